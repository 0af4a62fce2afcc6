#include "orchestrator/sweep/sweep_file.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "common/base/error.hpp"
#include "common/base/spelling.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/config/keys.hpp"
#include "orchestrator/record/fields.hpp"
#include "orchestrator/run/placeholders.hpp"
#include "orchestrator/sweep/formats.hpp"
#include "orchestrator/sweep/shipped.hpp"

namespace parorch {
namespace {

constexpr double kMostConfigs = 1e6;
constexpr double kMostBytes = 1e9;  // Of all the configs' keys, as text.
constexpr double kMostAxes = 100;
constexpr double kMostExcludes = 1000;

using Entries = std::vector<Json>;

void require_at_most(double most, double count, const char* whole, const char* parts) {
  if (count <= most) return;
  throw InputError(fmt::format("{} has {:.0f} {}, and the most is {:.0f}; split the sweep", whole,
                               count, parts, most));
}

double length_of(const Json& list) {
  return list.is_array() ? static_cast<double>(list.size()) : 1;
}

double text_bytes(const Json& value) { return static_cast<double>(plain_text(value).size()); }

/// Before anything is multiplied out.
void require_within_limits(const Json& file) {
  const Json& matrix = field(file, "matrix");
  require_at_most(kMostAxes, static_cast<double>(matrix.size()), "the matrix", "axes");
  require_at_most(kMostExcludes, length_of(field(file, "exclude")), "exclude", "entries");
  double configs = 1;
  for (const Json& axis : matrix) configs *= length_of(axis);
  require_at_most(kMostConfigs, configs, "the matrix", "configs");
  const auto included = static_cast<double>(field(file, "include").size());
  require_at_most(kMostConfigs, (matrix.empty() ? 0 : configs) + included, "it", "configs");
  double bytes = text_bytes(field(file, "defaults")) * (configs + included);
  for (const Json& axis : matrix)
    bytes += text_bytes(axis) * configs / std::max(length_of(axis), 1.0);
  require_at_most(kMostBytes, bytes, "multiplied out, it", "bytes");
}

void fill_sweep_dir(Json& json, const std::string& folder) {
  if (json.is_string()) json = fill_placeholder(json, "sweep_dir", folder);
  if (!json.is_structured()) return;
  for (Json& part : json) fill_sweep_dir(part, folder);
}

Json keys_at(const std::string& place, const Json& keys) {
  try {
    return normalize_keys(keys);
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", place, error.what()));
  }
}

/// One value may stand for a list of it.
Json as_list(const Json& value) { return value.is_array() ? value : Json::array({value}); }

Entries entries_at(const Json& file, const char* part) {
  Entries entries;
  if (file.value(part, Json()).is_null()) return entries;
  for (const Json& keys : as_list(file[part])) {
    entries.push_back(keys_at(fmt::format("{}[{}]", part, entries.size()), keys));
  }
  return entries;
}

Entries read_axis(const std::string& name, const Json& values) {
  const Key* key = find_key(name);
  const Json list = as_list(values);
  if (list.empty())
    throw InputError(fmt::format("matrix.{} is empty; give it a value or remove it", name));
  if (name == "command" && list.size() > 1 && list.front().is_string()) {
    throw InputError(
        "matrix.command must be a list of commands, each a list of words; a single command belongs "
        "in defaults");
  }
  Entries entries;
  for (const Json& value : list) {
    const bool is_own_value = key != nullptr && key->codec.merges && !value.contains(name);
    const Json keys = value.is_object() && !is_own_value ? value : Json::object({{name, value}});
    entries.push_back(keys_at(fmt::format("matrix.{}[{}]", name, entries.size()), keys));
  }
  return entries;
}

/// Else one axis would silently undo the other.
void require_separate_keys(const std::string& axis, const Entries& entries,
                           std::map<std::string, std::string>& owners) {
  const auto claim = [&](const std::string& key) {
    const std::string& owner = owners.emplace(key, axis).first->second;
    if (owner == axis) return;
    throw InputError(
        fmt::format("matrix.{} and matrix.{} both set {}; keep it in one axis", owner, axis, key));
  };
  for (const Json& keys : entries) {
    for (const auto& item : keys.items()) {
      if (!item.value().is_object()) {
        claim(item.key());
        continue;
      }
      for (const auto& member : item.value().items()) claim(item.key() + "." + member.key());
    }
  }
}

Entries cross(const Entries& slow, const Entries& fast) {
  Entries product;
  product.reserve(slow.size() * fast.size());
  for (const Json& base : slow) {
    for (const Json& keys : fast) {
      // An ordered object that grows copies all its members.
      auto& members = product.emplace_back(Json::object()).get_ref<Json::object_t&>();
      members.reserve(base.size() + keys.size());
      for (const auto& member : base.get_ref<const Json::object_t&>()) members.emplace_back(member);
      overlay_keys(product.back(), keys);
    }
  }
  return product;
}

Entries read_matrix(const Json& matrix, const Json& defaults) {
  if (!matrix.is_object())
    throw InputError("matrix must be an object of axes, such as {\"tp\": [1, 2]}");
  std::vector<Entries> axes;
  std::map<std::string, std::string> owners;
  for (const auto& axis : matrix.items()) {
    axes.push_back(read_axis(axis.key(), axis.value()));
    require_separate_keys(axis.key(), axes.back(), owners);
  }
  Entries product(1, defaults);
  for (const Entries& axis : axes) product = cross(product, axis);
  return product;
}

void require_known_parts(const Json& file) {
  const std::vector<std::string> parts = {"name",   "description", "defaults",
                                          "matrix", "exclude",     "include"};
  if (!file.is_object() || file.empty())
    throw InputError("a sweep is an object with " + joined(parts));
  for (const auto& item : file.items()) {
    if (item.key() == "$schema" || std::ranges::count(parts, item.key()) > 0) continue;
    throw InputError(fmt::format("unknown part \"{}\"; {}", item.key(),
                                 find_key(item.key()) != nullptr
                                     ? "a config key belongs in defaults or matrix"
                                     : suggestion(item.key(), parts)));
  }
}

}  // namespace

SweepFile read_sweep_file(const std::filesystem::path& typed) {
  const std::filesystem::path path = locate_sweep(typed);
  Json file = read_sweep_document(path);
  SweepFile sweep{.path = path, .name = path.stem()};
  try {
    require_known_parts(file);
    require_within_limits(file);
    fill_sweep_dir(file, std::filesystem::absolute(path).lexically_normal().parent_path());
    if (const Json name = file.value("name", Json()); !name.is_null())
      sweep.name = plain_text(name);
    const Json defaults = keys_at("defaults", file.value("defaults", Json()));
    sweep.exclude = entries_at(file, "exclude");
    sweep.include = cross(Entries(1, defaults), entries_at(file, "include"));
    const Json matrix = file.value("matrix", Json());
    if (!matrix.empty() || matrix.is_array() || sweep.include.empty()) {
      sweep.matrix = read_matrix(matrix.is_null() ? Json::object() : matrix, defaults);
    }
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", path.string(), error.what()));
  }
  return sweep;
}

}  // namespace parorch
