#include "common/model/read_config.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <set>

#include "common/base/error.hpp"
#include "common/base/spelling.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/model/family.hpp"
#include "common/model/foreign_keys.hpp"

namespace parorch {
namespace {

/// What the kernels cannot do, though a family may describe it.
void check_computable(const LayerSpec& layer) {
  constexpr int kMostHeadDim = 256;
  if (layer.attention.head_dim > kMostHeadDim) {
    throw InputError(
        fmt::format("{} {} is not supported; the most is {}",
                    layer.attention.latent ? "qk_nope_head_dim + qk_rope_head_dim" : "head_dim",
                    layer.attention.head_dim, kMostHeadDim));
  }
  if (layer.attention.value_dim > kMostHeadDim) {
    throw InputError(fmt::format("v_head_dim {} is not supported; the most is {}",
                                 layer.attention.value_dim, kMostHeadDim));
  }
}

Json with_own_keys(const Family& family, Json json) {
  for (const auto& [alias, key] : family.aliases) {
    if (ConfigJson(json).has(alias.c_str())) json[key] = Json(json[alias]);
  }
  return json;
}

Json with_defaults(const Family& family, Json json) {
  // Elsewhere, null means the same as absent.
  const std::set<std::string> null_is_none = {
      "num_key_value_heads",     "pad_token_id", "sliding_window", "attn_logit_softcapping",
      "final_logit_softcapping", "q_lora_rank",  "norm_topk_prob", "rope_interleave"};
  const bool has_own_pad = json.contains("pad_token_id");
  for (const auto& [key, value] : family.defaults.items()) {
    if (!json.contains(key) || (json[key].is_null() && !null_is_none.contains(key)))
      json[key] = value;
  }
  if (!has_own_pad && json.value("pad_token_id", Json()) >= json.at("vocab_size"))
    json.erase("pad_token_id");
  return json;
}

ModelSpec read_as(const Family& family, const Json& given) {
  const Json json = with_defaults(family, given);
  const ConfigJson config(json);
  std::vector<Json> architectures;
  for (const std::string& name : family.architectures) architectures.push_back(Json::array({name}));
  config.require("architectures", architectures);
  ModelSpec model = family.read(config);
  model.family = &family;
  model.init_std = config.number("initializer_range", model.init_std);
  std::ranges::for_each(model.layer_pattern, check_computable);
  return model;
}

const Family& family_of(const ConfigJson& config) {
  if (!config.has("model_type"))
    throw InputError("it has no model_type, so it is not a Hugging Face config");
  std::vector<Json> types;
  for (const Family& family : all_families()) types.emplace_back(family.model_type);
  config.require("model_type", types);
  return *find_family(config.json()["model_type"].get<std::string>());
}

void refuse_variants(const ConfigJson& config) {
  config.require("pruned_heads", {Json::object()});
  config.require("per_layer_config", {Json::object()});
  config.require("is_causal", {true});
  config.require("is_encoder_decoder", {false});
}

ModelSpec read_language_model(const Json& json) {
  const ConfigJson config(json);
  const Family& family = family_of(config);
  refuse_variants(config);
  if (!family.has_obsolete_code) config.require("auto_map", {});
  refuse_experts(family, config);
  const Json given = with_own_keys(family, json);
  const std::vector<std::string> defaulted = defaulted_sizes(family, ConfigJson(given));
  ModelSpec model = read_as(family, given);
  if (!defaulted.empty()) {
    model.notes.push_back("the config leaves sizes to transformers' defaults: " +
                          joined(defaulted));
  }
  if (model.has_experts() && config.flag("output_router_logits", false)) {
    model.notes.emplace_back(
        "output_router_logits adds no load-balancing loss here; router_loss does");
  }
  return model;
}

ModelSpec read_multimodal(const ConfigJson& whole) {
  refuse_variants(whole);
  whole.require("auto_map", {});
  Json text = whole.json()["text_config"];
  if (!text.is_object()) throw InputError("text_config must be an object, not " + text.dump());
  const std::string type = plain_text(whole.json().value("model_type", Json("")));
  for (const Family& family : all_families()) {
    if (std::ranges::count(family.multimodal_types, type) > 0)
      text.emplace("model_type", Json(family.model_type));
  }
  text.erase("architectures");
  // transformers 5 says outside whether the head is tied, and 4 said it inside.
  constexpr const char* kTied = "tie_word_embeddings";
  if (whole.has(kTied) && (whole.flag(kTied, false) || !text.contains(kTied)))
    text[kTied] = whole.flag(kTied, false);
  return at_place("text_config:", [&] {
    ModelSpec model = read_language_model(text);
    model.multimodal = true;
    model.notes.insert(
        model.notes.begin(),
        fmt::format("{} is multimodal; only its language model, in text_config, is used", type));
    return model;
  });
}

}  // namespace

ModelSpec read_config(const Json& json) {
  const ConfigJson config(json);
  const bool multimodal = config.has("text_config");
  ModelSpec model = multimodal ? read_multimodal(config) : read_language_model(json);
  model.quantized = config.has("quantization_config") ||
                    (multimodal && ConfigJson(json["text_config"]).has("quantization_config"));
  if (model.quantized) {
    model.notes.emplace_back(
        "it has a quantization_config, so only its shape is used: it trains unquantised (in bf16 "
        "on a GPU), from random weights");
  }
  return model;
}

std::vector<std::string> preset_names() {
  std::vector<std::string> names;
  for (const Family& family : all_families()) {
    for (const Preset& preset : family.presets) names.emplace_back(preset.name);
  }
  return names;
}

// Each is read on first use, since reading them all would add milliseconds to every start.
const ModelSpec* find_preset(const std::string& name) {
  static std::mutex mutex;
  static std::map<const Preset*, ModelSpec> models;
  const std::string lower = lower_case(name);
  for (const Family& family : all_families()) {
    for (const Preset& preset : family.presets) {
      if (preset.name.size() != name.size() || lower_case(preset.name) != lower) continue;
      const std::scoped_lock lock(mutex);
      if (!models.contains(&preset)) {
        ModelSpec model = read_as(family, Json::parse(preset.config));
        model.name = preset.name;
        models.emplace(&preset, std::move(model));
      }
      return &models.at(&preset);
    }
  }
  return nullptr;
}

}  // namespace parorch
