#include "common/model/config_json.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "common/base/error.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"

namespace parorch {

template <class Value, class Reader>
Value ConfigJson::read(const char* name, const Value& usual, Reader reader) const {
  return at_place(name,
                  [&] { return has(name) ? static_cast<Value>(reader(json_[name])) : usual; });
}

bool ConfigJson::has(const char* name) const {
  return json_.contains(name) && !json_[name].is_null();
}

int ConfigJson::count(const char* name, int usual, int least) const {
  constexpr int kMost = 1 << 24;
  return read(name, usual,
              [least](const Json& value) { return read_integer(value, least, kMost); });
}

int ConfigJson::row(const char* name, int rows) const {
  return read(name, -1, [rows](const Json& value) {
    if (value.is_number_integer() && value < 0 && value >= -rows) return rows + value.get<int>();
    return static_cast<int>(read_integer(value, 0, rows - 1));
  });
}

double ConfigJson::number(const char* name, double usual) const {
  return read(name, usual, [](const Json& value) { return read_number(value, 1e-30); });
}

bool ConfigJson::flag(const char* name, bool usual) const {
  return read(name, usual, read_boolean);
}

std::vector<double> ConfigJson::numbers(const char* name, std::size_t size) const {
  if (!has(name) || !json_[name].is_array() || json_[name].size() != size)
    throw InputError(fmt::format("{} must be a list of {}", name, counted(size, "number")));
  return read(name, std::vector<double>(), [](const Json& list) {
    std::vector<double> values;
    for (const Json& value : list) values.push_back(read_number(value, 1e-30));
    return values;
  });
}

const Json& ConfigJson::by_layer(const char* name, int layers) const {
  if (has(name) && json_[name].is_array() && std::ssize(json_[name]) >= layers) return json_[name];
  throw InputError(fmt::format("{} must be a list with an entry for each of {}", name,
                               counted(layers, "layer")));
}

Activation ConfigJson::activation(const char* name) const {
  static const std::map<std::string, Activation> known = {
      {"silu", Activation::silu},
      {"swish", Activation::silu},
      {"relu", Activation::relu},
      {"gelu", Activation::gelu},
      {"gelu_python", Activation::gelu},
      {"gelu_new", Activation::gelu_tanh},
      {"gelu_fast", Activation::gelu_tanh},
      {"gelu_accurate", Activation::gelu_tanh},
      {"gelu_python_tanh", Activation::gelu_tanh},
      {"gelu_pytorch_tanh", Activation::gelu_tanh}};
  std::vector<Json> names;
  names.reserve(known.size());
  for (const auto& entry : known) names.emplace_back(entry.first);
  require(name, names);
  return known.at(json_.at(name));
}

void ConfigJson::require(const char* name, const std::vector<Json>& computed) const {
  if (!has(name) || std::ranges::find(computed, json_[name]) != computed.end()) return;
  std::vector<std::string> choices;
  choices.reserve(computed.size());
  for (const Json& value : computed) choices.push_back(value.dump());
  throw InputError(
      fmt::format("{} {} is not supported{}", name, json_[name].dump(),
                  choices.empty() ? "" : "; parorch computes " + joined(choices, " or ")));
}

void require_multiple(int whole, const char* whole_name, int part, const char* part_name) {
  if (whole % part == 0) return;
  throw InputError(
      fmt::format("{} {} is not a multiple of {} {}", whole_name, whole, part_name, part));
}

}  // namespace parorch
