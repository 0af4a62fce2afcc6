#include "common/model/config_json.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/error.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"

namespace parorch {

template <class Value, class Reader>
Value ConfigJson::read(const char* name, Value usual, Reader reader) const {
  try {
    return has(name) ? static_cast<Value>(reader(json_[name])) : usual;
  } catch (const InputError& error) {
    throw InputError(fmt::format("{} {}", name, error.what()));
  }
}

bool ConfigJson::has(const char* name) const {
  return json_.contains(name) && !json_[name].is_null();
}

int ConfigJson::count(const char* name, int usual) const {
  constexpr int kMost = 1 << 24;
  return read(name, usual, [](const Json& value) { return read_integer(value, 1, kMost); });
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
      fmt::format("{} {} is no multiple of {} {}", whole_name, whole, part_name, part));
}

}  // namespace parorch
