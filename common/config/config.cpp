// What follows from the table of keys: look-up, checking, and JSON in both directions.
#include "common/config/config.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/base/error.hpp"
#include "common/base/spelling.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/config/aliases.hpp"
#include "common/config/keys.hpp"
#include "common/model/load.hpp"

namespace parorch {
namespace {

const Key& known_key(const std::string& name) {
  if (const Key* key = find_key(name)) return *key;
  std::vector<std::string> names;
  for (const Key& key : config_keys()) names.push_back(key.name);
  throw InputError(fmt::format("unknown key \"{}\"; {}", name, suggestion(name, names)));
}

/// As people write it, for a key that takes no list: alone in a list, or a word in any case.
Json plain_value(const Key& key, const Json& value) {
  if (key.codec.merges || key.name == "command") return value;
  if (value.is_array() && key.codec.placeholder != "LIST") {
    if (value.size() == 1) return plain_value(key, value[0]);
    throw InputError(fmt::format("{} takes one value, not {}; a list of values belongs in matrix",
                                 key.name, plain_text(value)));
  }
  if (!value.is_string()) return value;
  std::string word = lower_case(plain_text(value));
  std::erase(word, ' ');
  const bool known = word == "auto" || word == "none" || word == "off" || is_reserved_preset(word);
  const bool is_path = key.codec.placeholder == "FILE" || key.codec.placeholder == "DIR";
  return known && !is_path ? Json(word) : value;
}

Json normalize_value(const Key& key, const Json& written) {
  const Json value = without_alias(key.name, plain_value(key, written));
  const bool auto_is_default = key.set_default != nullptr && key.name != "bind";
  if (value.is_null() || (auto_is_default && value == "auto")) return nullptr;
  Config scratch;
  at_place(key.name, [&] { key.codec.read(value, scratch); });
  if (is_reserved_preset(scratch.model)) scratch.model = find_preset(scratch.model)->name;
  const Json normal = key.codec.write(scratch);
  // Null would leave the key open, and plan must be able to hold it at "all".
  return normal.is_null() && key.codec.placeholder == kCountOrAll ? Json("all") : normal;
}

}  // namespace

const Key* find_key(std::string name) {
  name = lower_case(name);
  std::ranges::replace(name, '-', '_');
  if (name == kGpusAlias) name = "ranks";
  for (const Key& key : config_keys()) {
    if (name == key.name || (!name.empty() && name == key.alias)) return &key;
  }
  return nullptr;
}

Json normalize_keys(const Json& keys) {
  Json normal = Json::object();
  if (keys.is_null()) return normal;
  if (!keys.is_object()) {
    throw InputError(fmt::format("must be an object of config keys, not {}", plain_text(keys)));
  }
  if (constexpr std::size_t kMostKeys = 1000; keys.size() > kMostKeys)
    throw InputError(fmt::format("has {} keys, and the most is {}", keys.size(), kMostKeys));
  for (const auto& item : keys.items()) {
    const std::size_t dot = item.key().find('.');
    const Key* owner = find_key(item.key().substr(0, dot));
    const bool is_member = dot != std::string::npos && owner != nullptr && owner->codec.merges;
    const Key& key = is_member ? *owner : known_key(item.key());
    if (normal.contains(key.name) && !key.codec.merges) {
      const auto all = keys.items();
      const auto first = std::find_if(
          all.begin(), all.end(), [&](const auto& other) { return find_key(other.key()) == &key; });
      throw InputError(fmt::format("{} is given twice, as {} and as {}; keep one", key.name,
                                   first.key(), item.key()));
    }
    const Json value =
        is_member ? Json::object({{item.key().substr(dot + 1), item.value()}}) : item.value();
    const Json part = normalize_value(key, value);
    if (is_member && normal.contains(key.name) && normal[key.name].contains(part.begin().key()))
      throw InputError(fmt::format("{} is given twice, once inside {}", item.key(), key.name));
    overlay_keys(normal, Json::object({{key.name, part}}));
  }
  return normal;
}

void overlay_keys(Json& base, const Json& keys) {
  for (const auto& item : keys.items()) {
    Json& value = base[item.key()];
    if (value.is_object() && item.value().is_object()) {
      value.update(item.value());
    } else {
      value = item.value();
    }
  }
}

std::string strategy_label(const Config& config) {
  std::string name = known_key("strategy").codec.write(config);
  if (config.strategy == Strategy::megatron || config.tp * config.pp > 1)
    name += fmt::format("_tp{}_pp{}", config.tp, config.pp);
  if (config.cp > 1) name += fmt::format("_cp{}", config.cp);
  if (config.ep > 1) name += fmt::format("_ep{}", config.ep);
  return name;
}

std::string chosen_layout(const Config& config, const std::function<bool(const char*)>& uses) {
  if (uses("strategy")) return strategy_label(config);
  std::vector<std::string> parts;
  if (uses("tp")) parts.push_back(fmt::format("tp{}", config.tp));
  if (uses("pp")) parts.push_back(fmt::format("pp{}", config.pp));
  if (config.cp > 1) parts.push_back(fmt::format("cp{}", config.cp));
  if (config.ep > 1) parts.push_back(fmt::format("ep{}", config.ep));
  return joined(parts, "_");
}

std::string command_name(const std::vector<std::string>& command) {
  const auto script = std::ranges::find_if(command, [](const std::string& word) {
    return (word.ends_with(".py") || word.ends_with(".sh")) &&
           word.find_first_of(" =") == std::string::npos;
  });
  const std::string& word = script == command.end() ? command.front() : *script;
  return word.substr(word.rfind('/') + 1);
}

void to_json(Json& json, const Config& config) {
  json = Json::object();
  auto& members = json.get_ref<Json::object_t&>();
  members.reserve(config_keys().size());
  for (const Key& key : config_keys()) members.emplace_back(key.name, key.codec.write(config));
}

void from_json(const Json& json, Config& config) {
  config = Config();
  for (const Key& key : config_keys()) {
    const auto found = json.find(key.name);
    if (found != json.end() && !found->is_null()) key.codec.read(*found, config);
  }
  fit_fp8_to_backend(config);
}

void fit_fp8_to_backend(Config& config) {
  const bool emulated = config.backend == BackendKind::cpu && config.command.empty();
  if (config.fp8) config.dtype = emulated ? DType::fp32 : DType::bf16;
}

}  // namespace parorch
