#include "common/config/resolve.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "common/base/error.hpp"
#include "common/base/text.hpp"
#include "common/base/values.hpp"
#include "common/config/command_syntax.hpp"
#include "common/config/commands_model.hpp"
#include "common/config/layout_options.hpp"
#include "common/config/lora_keys.hpp"
#include "common/config/stack.hpp"
#include "common/hub/cache.hpp"
#include "common/model/inventory.hpp"
#include "common/model/load.hpp"

namespace parorch {
namespace {

std::string absolute_path(const std::string& path) {
  std::string text = std::filesystem::absolute(path).lexically_normal();
  if (text.size() > 1 && text.ends_with('/')) text.pop_back();
  return text;
}

/// Megatron's pair also goes by its index, and by the prefix that --data-path takes.
std::string token_file(const std::string& path) {
  const std::string prefix = path.ends_with(".idx") ? path.substr(0, path.size() - 4) : path;
  std::error_code absent;
  const auto exists = [&](const std::string& file) {
    return std::filesystem::exists(file, absent);
  };
  const bool is_pair = exists(prefix + ".idx") && exists(prefix + ".bin");
  return is_pair && (prefix != path || !exists(path)) ? prefix + ".bin" : path;
}

bool counts_in_id(const Key& key, const Config& config, const Basis& basis) {
  if (key.in_id == InId::if_given) return basis.given.contains(key.name);
  if (key.in_id != InId::off_default) return key.in_id == InId::always;
  // global_batch sets batch.
  if (key.name != "batch" && !basis.given.contains(key.name)) return false;
  if (config.offload != Offload::zenflow && std::ranges::count(kZenFlowKeys, key.name) > 0)
    return false;
  if (config.command.empty() && std::ranges::count(kCommandKeys, key.name) > 0) return false;
  if (config.lora_rank == 0 && std::ranges::count(kLoraOptionKeys, key.name) > 0) return false;
  const bool may_route = basis.model.has_experts() || !config.command.empty();
  if (!may_route && std::ranges::count(kRoutingKeys, key.name) > 0) return false;
  for (const LayoutOption& option : kLayoutOptions) {
    if (key.name == option.key && !option.acts_in(config)) return false;
  }
  Config usual = key.set_default == nullptr ? Config() : config;
  if (key.set_default != nullptr) key.set_default(usual, basis);
  return key.codec.write(usual) != key.codec.write(config);
}

/// An edited config.json is another model.
std::string sizes_in_id(const ModelSpec& model) {
  return fmt::format(" {} {} {} {}", model.layers, model.layer(0).attention.heads, model.width,
                     parameter_count(model));
}

/// Hashes lines sorted by name, so that the order of declaration is free to change.
std::string config_id(const Config& config, const Basis& basis) {
  std::map<std::string, std::string> parts;
  for (const Key& key : config_keys()) {
    if (!counts_in_id(key, config, basis)) continue;
    const Json value = key.codec.write(config);
    parts[key.name] =
        value.is_number_float() ? fmt::format("{}", value.get<double>()) : plain_text(value);
  }
  if (is_hub_id(config.model) || goes_by_name(config, basis.model)) {
    parts["model"] += sizes_in_id(known_by_name(config.model));
  } else if (!preset_named(config.model)) {
    parts["model"] += sizes_in_id(basis.model);
  }
  std::string text;
  for (const auto& [name, value] : parts) text += fmt::format("{}={}\n", name, value);
  return hash_text(text);
}

Placeholders placeholders_of(const Resolved& run) {
  Placeholders found;
  for (const std::string& word : run.config.command) {
    if (word.find('{') == std::string::npos) continue;
    const auto conditional = as_conditional(word);
    if (conditional) found.conditions.insert(run.placeholder_key(conditional->name));
    fill_word(conditional ? conditional->text : word, false, [&](const std::string& name) {
      found.values.insert(run.placeholder_key(name));
      return std::string();
    });
  }
  return found;
}

}  // namespace

Resolved resolve_defaults(const Json& keys, const Site& site) {
  return Resolver().resolve(normalize_keys(keys), site);
}

bool Resolved::uses(const std::string& key) const {
  return config.command.empty() || given.contains(key) || command_follows(key);
}

bool Resolved::command_follows(const std::string& key) const {
  std::vector<std::string> names = {key};
  if (key == "strategy") names.emplace_back("label");
  if (key == "model") names.insert(names.end(), {"layers", "heads", "width"});
  return std::ranges::any_of(names, [&](const std::string& name) {
    return passes(name) || placeholders.conditions.contains(name);
  });
}

std::string Resolved::placeholder_key(const std::string& name) const {
  const Key* key = find_key(name);
  return key != nullptr && !config.params.contains(name) ? key->name : name;
}

void Resolver::find_model(Resolved& run) {
  const std::string& name = run.config.model;
  try {
    if (!models_.contains(name)) models_.emplace(name, load_model(name));
    run.model = models_.at(name);
  } catch (const InputError& error) {
    if (run.config.command.empty()) throw;
    run.model = known_by_name(name);
    run.model_problem = error.what();
  }
}

void Resolver::find_stack(Config& config) {
  config.stack = built_in_stack_name(config.stack).value_or(config.stack);
  if (config.stack == kOwnStack) return;
  std::shared_ptr<const Stack>& profile = stacks_[config.stack];
  if (!profile) profile = std::make_shared<Stack>(load_stack(config.stack));
  config.stack_profile = profile;
  if (!built_in_stack_name(config.stack)) config.stack = absolute_path(config.stack);
}

Resolved Resolver::resolve(Json keys, const Site& site) {
  for (auto key = keys.begin(); key != keys.end();)
    key = key->is_null() ? keys.erase(key) : std::next(key);
  Resolved run{.given = std::move(keys)};
  Config& config = run.config;
  from_json(run.given, config);
  run.placeholders = placeholders_of(run);
  find_stack(config);
  find_model(run);
  if (!config.adapter.empty()) config.adapter = absolute_path(config.adapter);
  apply_lora_keys(run);
  const bool is_preset = preset_named(config.model) != nullptr;
  if (goes_by_name(config, run.model)) {
    const ModelSpec named = known_by_name(config.model);
    run.model.name = named.name;
    run.model.positions = named.positions;
  } else if (is_preset) {
    config.model = run.model.name;
  } else if (run.model_problem.empty() && !is_hub_id(config.model)) {
    config.model = absolute_path(config.model);
  }
  if (!config.tokens.empty()) config.tokens = absolute_path(config.tokens);
  if (!config.tokens.empty() && config.command.empty()) config.tokens = token_file(config.tokens);

  const Basis basis{run.given, run.model, site};
  for (const Key& key : config_keys()) {
    if (key.name == "batch" && run.given.contains("global_batch")) {
      config.batch = static_cast<int>(ceil_div(config.global_batch, config.ranks));
    } else if (key.set_default != nullptr && !run.given.contains(key.name)) {
      key.set_default(config, basis);
    } else if (key.name == "dtype") {
      fit_fp8_to_backend(config);
    }
  }
  run.id = config_id(config, basis);
  // A preset has no weights that were trained to a length.
  if (is_preset && (run.model.learned_positions || config.seq > run.model.positions))
    run.model.positions = config.seq;
  return run;
}

Resolved resolve_config(const Json& keys, const Site& site) {
  Resolved run = resolve_defaults(keys, site);
  if (const auto problem = layout_problem(run)) throw InputError(*problem);
  return run;
}

}  // namespace parorch
