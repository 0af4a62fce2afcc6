#include "common/model/lora.hpp"

#include <fmt/format.h>

#include <boost/regex.hpp>
#include <set>

#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "common/base/spelling.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/model/family.hpp"
#include "common/model/inventory.hpp"

namespace parorch {
namespace {

using Names = std::vector<std::string>;
using Matcher = std::function<bool(const std::string&)>;

Names linear_modules(const ModelSpec& model, int layer) {
  Names modules;
  for (const TensorSpec& tensor : layer_tensors(model, layer)) {
    if (std::ranges::count(kAdaptedRoles, tensor.role) > 0 &&
        std::ranges::count(modules, tensor.module) == 0)
      modules.emplace_back(tensor.module);
  }
  return modules;
}

/// Each module, and the entries of the layer pattern that have it.
using ModuleUses = std::vector<std::pair<std::string, std::set<int>>>;

ModuleUses module_uses(const ModelSpec& model) {
  ModuleUses uses;
  for (int entry = 0; entry < std::ssize(model.layer_pattern); ++entry) {
    for (const std::string& module : linear_modules(model, entry)) {
      auto use = std::ranges::find(uses, module, &ModuleUses::value_type::first);
      if (use == uses.end()) use = uses.insert(use, {module, {}});
      use->second.insert(entry);
    }
  }
  return uses;
}

Names linear_modules(const ModelSpec& model) {
  Names modules;
  for (const auto& use : module_uses(model)) modules.push_back(use.first);
  return modules;
}

/// The routed experts and what weighs them, under all their names in transformers 4 and 5.
Names routed_modules(const ModelSpec& model) {
  if (!model.has_experts()) return {};
  const ModuleNames& names = model.family->names;
  const std::string experts(names.experts_in.substr(0, names.experts_in.rfind('.')));
  Names modules = {experts};
  for (const auto name : {names.router, names.shared_gate, names.experts_in, names.experts_out}) {
    if (!name.empty()) modules.emplace_back(name);
  }
  for (const auto name : {names.expert_gate, names.expert_up, names.expert_down}) {
    if (!name.empty()) modules.push_back(fmt::format("{}.0.{}", experts, name));
  }
  return modules;
}

std::string last_part(const std::string& module) { return module.substr(module.rfind('.') + 1); }

bool is_named_by(const std::string& module, const std::string& target) {
  return module == target || module.ends_with("." + target);
}

/// What may come before "layers", in transformers 5 and 4.
Names module_prefixes(const ModelSpec& model) {
  if (model.multimodal)
    return {"model.language_model.", "language_model.model.", "model.text_model."};
  return {std::string(model.family->names.prefix)};
}

/// PEFT takes a list as the ends of names, and a string as a regular expression.
Matcher matcher_of(const Json& patterns) {
  if (patterns.is_string()) {
    return [regex = boost::regex(patterns.get<std::string>())](const std::string& module) {
      return boost::regex_match(module, regex);
    };
  }
  const Names targets = patterns.empty() ? Names() : read_words(patterns);
  return [targets](const std::string& module) {
    return std::ranges::any_of(targets, [&](const auto& end) { return is_named_by(module, end); });
  };
}

/// Of a block's linear layers. LoraSpec has no others, and each in every block that has it.
Names matching_modules(const ModelSpec& model, const Matcher& matches) {
  const ModuleNames& names = model.family->names;
  const Names prefixes = module_prefixes(model);
  const auto is_target = [&](std::string_view name) {
    return std::ranges::any_of(
        prefixes, [&](const std::string& prefix) { return matches(prefix + std::string(name)); });
  };
  const auto outside = [](std::string_view name) {
    return InputError(
        fmt::format("{} is not supported; parorch adapts only the blocks' linear layers", name));
  };
  for (const std::string_view name : {names.embedding, names.positions}) {
    if (!name.empty() && is_target(name)) throw outside(name);
  }
  for (const std::string_view name : {names.head, ModuleNames().head}) {
    if (matches(std::string(name))) throw outside(name);
  }
  Names modules;
  for (const auto& [module, entries] : module_uses(model)) {
    int count = 0;
    int present = 0;
    for (int layer = 0; layer < model.layers; ++layer) {
      if (!entries.contains(layer % static_cast<int>(model.layer_pattern.size()))) continue;
      ++present;
      count += is_target(fmt::format("{}.{}.{}", names.layers, layer, module)) ? 1 : 0;
    }
    if (count == 0) continue;
    if (count < present) {
      throw InputError(fmt::format("{} in only {} of {} layers is not supported; adapt all or none",
                                   module, count, present));
    }
    modules.push_back(module);
  }
  for (const std::string& module : routed_modules(model)) {
    // A name such as up_proj means the dense layers and shared experts, where there are any.
    const auto is_namesake = [&](const auto& other) {
      return last_part(other) == last_part(module);
    };
    if (std::ranges::any_of(modules, is_namesake) ||
        !is_target(fmt::format("{}.{}.{}", names.layers, model.layers - 1, module)))
      continue;
    throw InputError(fmt::format(
        "{} is not supported; parorch adapts neither routed experts nor routers and gates, only {}",
        module, joined(linear_modules(model))));
  }
  return modules;
}

Names target_choices(const ModelSpec& model) {
  std::set<std::string> names;
  for (const std::string& module : linear_modules(model)) names.insert(last_part(module));
  return {names.begin(), names.end()};
}

/// So that a variant which a later PEFT adds is refused too, all but these must be off.
void refuse_lora_variants(const ConfigJson& config, int layers) {
  static const Names harmless = split(
      "peft_type task_type r lora_alpha use_rslora target_modules exclude_modules bias "
      "init_lora_weights layers_to_transform layers_pattern auto_mapping base_model_name_or_path "
      "revision inference_mode peft_version lora_dropout fan_in_fan_out megatron_core "
      "qalora_group_size eva_config runtime_config ensure_weight_tying",
      ' ');
  config.require("peft_type", {"LORA"});
  config.require("task_type", {"CAUSAL_LM"});
  config.require("bias", {"none"});
  // The other ways to start also change the base model's weights.
  config.require("init_lora_weights", {true, false, "gaussian", "eva", "orthogonal"});
  for (const auto& [key, value] : config.json().items()) {
    if (!value.empty() && value != false && std::ranges::count(harmless, key) == 0)
      config.require(key.c_str(), {});
  }
  const Json chosen = config.json().value("layers_to_transform", Json());
  for (int layer = 0; layer < layers && !chosen.empty(); ++layer) {
    if (std::count(chosen.begin(), chosen.end(), layer) == 0)
      config.require("layers_to_transform", {});
  }
}

Names adapted_modules(const ConfigJson& config, const ModelSpec& model) {
  Json targets = config.json().value("target_modules", Json());
  if (targets.is_string() && lower_case(plain_text(targets)) == "all-linear")
    targets = linear_modules(model);
  try {
    const Matcher included = matcher_of(targets);
    const Matcher excluded = matcher_of(config.json().value("exclude_modules", Json()));
    Names modules = matching_modules(
        model, [&](const std::string& module) { return included(module) && !excluded(module); });
    if (!modules.empty()) return modules;
  } catch (const std::runtime_error& error) {
    throw InputError(fmt::format("target_modules: {}", error.what()));
  }
  throw InputError(
      fmt::format("target_modules {} names no linear layer of {}, which has {}; give the --model "
                  "that the adapter was trained on",
                  targets.dump(), model.name, joined(target_choices(model))));
}

}  // namespace

std::vector<std::string> lora_modules(const ModelSpec& model, const Names& targets) {
  if (targets.empty()) return linear_modules(model);
  // PEFT passes over a name that matches nothing, and so a misspelt one would go unnoticed.
  for (const std::string& target : targets) {
    const Matcher matches = matcher_of(Json::array({target}));
    if (!matching_modules(model, matches).empty()) continue;
    throw InputError(fmt::format("{} has no linear layer \"{}\"; {}", model.name, target,
                                 suggestion(target, target_choices(model))));
  }
  return matching_modules(model, matcher_of(targets));
}

std::vector<std::string> lora_targets(const ModelSpec& model, const LoraSpec& lora) {
  // PEFT would take a bare up_proj for the routed experts' too.
  Names all = routed_modules(model);
  std::ranges::copy(linear_modules(model), std::back_inserter(all));
  std::set<std::string> targets;
  for (const std::string& module : lora.modules) {
    const auto is_namesake = [&](const auto& other) {
      return last_part(other) == last_part(module);
    };
    const bool suffices =
        std::ranges::count_if(all, is_namesake) == std::ranges::count_if(lora.modules, is_namesake);
    targets.insert(suffices ? last_part(module) : module);
  }
  return {targets.begin(), targets.end()};
}

LoraSpec read_adapter(const std::filesystem::path& folder, const ModelSpec& model) {
  const std::filesystem::path file = folder / kAdapterConfigFile;
  std::error_code absent;
  if (!std::filesystem::exists(file, absent)) {
    throw InputError(
        fmt::format("adapter {} has no {}; name a folder that PEFT or finetune has saved",
                    folder.string(), kAdapterConfigFile));
  }
  const Json json = read_settings_file(file);
  LoraSpec lora{.weight_file = folder / kAdapterWeightsFile};
  at_place(file.string() + ":", [&] {
    if (!json.is_object()) throw InputError("it must be a JSON object");
    const ConfigJson config(json);
    refuse_lora_variants(config, model.layers);
    lora.rank = config.count("r", 8);
    lora.alpha = config.number("lora_alpha", 8);
    lora.rslora = config.flag("use_rslora", false);
    lora.modules = adapted_modules(config, model);
  });
  if (std::filesystem::exists(lora.weight_file, absent)) return lora;
  throw InputError(
      fmt::format("adapter {} has no {}; if it has another format, load it in PEFT and call "
                  "save_pretrained()",
                  folder.string(), kAdapterWeightsFile));
}

Json adapter_config(const ModelSpec& model, const LoraSpec& lora, const std::string& base) {
  const Names targets = lora_targets(model, lora);
  Json json = {{"peft_type", "LORA"},
               {"task_type", "CAUSAL_LM"},
               {"base_model_name_or_path", base},
               {"r", lora.rank},
               {"lora_alpha", lora.alpha},
               {"lora_dropout", 0.0},
               {"use_rslora", lora.rslora},
               {"bias", "none"},
               {"fan_in_fan_out", model.family->names.transposed},
               {"inference_mode", true},
               {"target_modules", targets}};
  // PEFT declares it an integer, and some servers hold it to that.
  if (lora.alpha < 1e9 && lora.alpha == std::floor(lora.alpha))
    json["lora_alpha"] = static_cast<int>(lora.alpha);
  // A vision tower has modules of the same names.
  if (model.multimodal) {
    json["target_modules"] =
        fmt::format(R"(.*(language_model|text_model)\..*\.({}))", joined(targets, "|"));
  }
  return json;
}

}  // namespace parorch
