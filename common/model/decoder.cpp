#include "common/model/decoder.hpp"

#include <fmt/format.h>

#include "common/base/error.hpp"
#include "common/model/rope_config.hpp"

namespace parorch::families {
namespace {

constexpr const char* kFullKind = "full_attention";
constexpr const char* kSlidingKind = "sliding_attention";

/// The object under `name`, which may be absent, with `theta` unless it has its own.
Json rope_section(const ConfigJson& config, const char* name, double theta) {
  Json section = config.has(name) ? config.json()[name] : Json::object();
  if (!section.is_object())
    throw InputError(fmt::format("{} must be an object, not {}", name, section.dump()));
  if (!ConfigJson(section).has("rope_theta")) section["rope_theta"] = theta;
  return section;
}

RotarySpec read_common_rotary(const ConfigJson& config, const RopeContext& context) {
  const double theta = config.number("rope_theta", RotarySpec().theta);
  const char* name = rope_section_name(config);
  Json section = rope_section(config, name, theta);
  if (config.has("partial_rotary_factor"))
    section.emplace("partial_rotary_factor", Json(config.json()["partial_rotary_factor"]));
  if (constexpr const char* kOriginal = "original_max_position_embeddings"; config.has(kOriginal))
    section[kOriginal] = config.json()[kOriginal];
  return read_rope(name, ConfigJson(section), context);
}

bool is_sliding_kind(const Json& kind) {
  if (kind == kFullKind || kind == kSlidingKind) return kind == kSlidingKind;
  throw InputError(fmt::format(R"(layer_types {} is not supported; parorch computes "{}" or "{}")",
                               kind.dump(), kFullKind, kSlidingKind));
}

}  // namespace

Json decoder_defaults(std::string_view differences) {
  Json defaults = Json::parse(R"({"num_hidden_layers": 32, "num_attention_heads": 32,
      "num_key_value_heads": null, "head_dim": null, "hidden_size": 4096,
      "intermediate_size": 11008, "vocab_size": 32000, "max_position_embeddings": 2048,
      "hidden_act": "silu"})");
  defaults.update(Json::parse(differences));
  return defaults;
}

ModelSpec read_decoder(const ConfigJson& config, const DecoderOptions& options) {
  ModelSpec model;
  LayerSpec& layer = model.layer_pattern.front();
  AttentionSpec& attention = layer.attention;
  model.layers = config.count("num_hidden_layers");
  attention.heads = config.count("num_attention_heads");
  attention.kv_heads = config.count("num_key_value_heads", attention.heads);
  require_multiple(attention.heads, "num_attention_heads", attention.kv_heads,
                   "num_key_value_heads");
  model.width = config.count("hidden_size");
  if (!config.has("head_dim"))
    require_multiple(model.width, "hidden_size", attention.heads, "num_attention_heads");
  attention.head_dim = config.count("head_dim", model.width / attention.heads);
  layer.feed_forward = {config.count("intermediate_size"),
                        config.activation(options.activation_key), true};
  model.vocab = config.count("vocab_size");
  model.pad_id = config.row("pad_token_id", model.vocab);
  model.positions = config.count("max_position_embeddings");
  model.tied = config.flag("tie_word_embeddings", false);
  model.final_norm = layer.norm = {NormKind::rms_norm, config.number("rms_norm_eps", 1e-6)};
  if (!options.partial_rotary) config.require("partial_rotary_factor", {1});
  if (!options.rotary_by_kind) {
    attention.rotary =
        read_common_rotary(config, {attention.head_dim, model.positions, options.partial_rotary});
  }
  return model;
}

const char* rope_section_name(const ConfigJson& config) {
  const bool is_old = config.has("rope_scaling") && !config.json()["rope_scaling"].empty();
  return is_old ? "rope_scaling" : "rope_parameters";
}

void read_attention_bias(const ConfigJson& config, ModelSpec& model) {
  AttentionSpec& attention = model.layer_pattern.front().attention;
  attention.qkv_bias = attention.out_bias = config.flag("attention_bias", false);
}

void read_mlp_bias(const ConfigJson& config, ModelSpec& model) {
  FeedForwardSpec& mlp = model.layer_pattern.front().feed_forward;
  mlp.up_bias = mlp.down_bias = config.flag("mlp_bias", false);
}

void change_layers(ModelSpec& model, const std::function<void(int, LayerSpec&)>& change) {
  constexpr int kMostLayers = 4096;
  if (model.layers > kMostLayers) {
    throw InputError(fmt::format("num_hidden_layers {} is not supported; the most is {}",
                                 model.layers, kMostLayers));
  }
  std::vector<LayerSpec> all;
  for (int index = 0; index < model.layers; ++index)
    change(index, all.emplace_back(model.layer(index)));
  auto period_end = all.begin() + 1;
  while (!std::equal(period_end, all.end(), all.begin())) ++period_end;
  model.layer_pattern.assign(all.begin(), period_end);
}

void read_windows(const ConfigJson& config, ModelSpec& model,
                  const std::function<bool(int)>& slides) {
  change_layers(model, [&](int index, LayerSpec& layer) {
    const bool sliding = config.has("layer_types")
                             ? is_sliding_kind(config.by_layer("layer_types", model.layers)[index])
                             : slides(index);
    if (!sliding) return;
    if (!config.has("sliding_window"))
      throw InputError(fmt::format(
          "layer {} uses sliding-window attention, but sliding_window is not set", index));
    layer.attention.window = config.count("sliding_window");
  });
}

void refuse_unused_windows(const ConfigJson& config, const ModelSpec& model) {
  for (const LayerSpec& layer : model.layer_pattern) {
    if (layer.attention.window > 0 && !config.flag("use_sliding_window", false))
      throw InputError("layer_types has sliding layers, and use_sliding_window is false");
  }
}

void read_last_layers_windows(const ConfigJson& config, ModelSpec& model) {
  const bool used = config.flag("use_sliding_window", false) && config.has("sliding_window");
  const int first = used ? config.count("max_window_layers", 28, 0) : model.layers;
  read_windows(config, model, [first](int layer) { return layer >= first; });
  refuse_unused_windows(config, model);
}

void read_rotary_by_kind(const ConfigJson& config, ModelSpec& model, double sliding_theta) {
  const Json kinds = config.has("rope_parameters") ? config.json()["rope_parameters"] : Json();
  for (const auto& item : kinds.items()) {
    if (item.key() == kFullKind || item.key() == kSlidingKind) continue;
    throw InputError(
        fmt::format("rope_parameters must have a section for {} and one for {}, not {}", kFullKind,
                    kSlidingKind, kinds.dump()));
  }
  const double theta = config.number("rope_theta", RotarySpec().theta);
  Json full = rope_section(ConfigJson(kinds), kFullKind, theta);
  full.update(rope_section(config, "rope_scaling", ConfigJson(full).number("rope_theta", theta)));
  const auto read = [&](const char* kind, Json section) {
    section.erase("truncate");  // transformers does not look for it in a kind's section.
    return read_rope(fmt::format("rope_parameters.{}", kind), ConfigJson(section),
                     {model.layer(0).attention.head_dim, model.positions});
  };
  const RotarySpec of_full = read(kFullKind, full);
  const RotarySpec of_sliding =
      read(kSlidingKind, rope_section(ConfigJson(kinds), kSlidingKind, sliding_theta));
  for (LayerSpec& layer : model.layer_pattern)
    layer.attention.rotary = layer.attention.window > 0 ? of_sliding : of_full;
}

}  // namespace parorch::families
