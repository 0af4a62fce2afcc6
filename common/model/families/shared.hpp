// What the families that descend from Llama have in common.
#pragma once

#include <fmt/format.h>

#include "common/base/error.hpp"
#include "common/model/family.hpp"

namespace parorch::families {

inline constexpr ModuleNames kUsualNames = {.prefix = "model.",
                                            .embedding = "embed_tokens",
                                            .layers = "layers",
                                            .attention_norm = "input_layernorm",
                                            .query = "self_attn.q_proj",
                                            .key = "self_attn.k_proj",
                                            .value = "self_attn.v_proj",
                                            .attention_out = "self_attn.o_proj",
                                            .mlp_norm = "post_attention_layernorm",
                                            .gate = "mlp.gate_proj",
                                            .up = "mlp.up_proj",
                                            .down = "mlp.down_proj",
                                            .final_norm = "norm"};

/// transformers 4 has `rope_theta` and `rope_scaling`; 5 has both in `rope_parameters`.
inline void read_rope(const char* section, const Json& json, int positions, RotarySpec& rotary) {
  if (json.is_null()) return;
  if (!json.is_object()) throw InputError("rotary settings must be an object, not " + json.dump());
  const ConfigJson config(json);
  const char* type = config.has("rope_type") ? "rope_type" : "type";
  config.require(type, {"default", "llama3"});
  config.require("partial_rotary_factor", {1});
  rotary.theta = config.number("rope_theta", rotary.theta);
  for (const auto& item : json.items()) {
    if (item.value().is_object()) {
      throw InputError(fmt::format("{}.{} is not supported; parorch rotates alike in every layer",
                                   section, item.key()));
    }
    if (config.has(type) || item.value().is_null() || item.key() == "rope_theta" ||
        item.key() == "partial_rotary_factor") {
      continue;
    }
    throw InputError(
        fmt::format(R"({} has {} and no rope_type; parorch computes "default" or "llama3")",
                    section, item.key()));
  }
  if (!config.has(type) || json[type] == "default") return;
  for (const char* name : {"factor", "low_freq_factor", "high_freq_factor"}) {
    if (!config.has(name)) throw InputError(fmt::format("llama3 rotary scaling lacks {}", name));
  }
  const RopeScaling scaling{config.number("factor", 0), config.number("low_freq_factor", 0),
                            config.number("high_freq_factor", 0),
                            config.count("original_max_position_embeddings", positions)};
  if (scaling.high_freq_factor <= scaling.low_freq_factor) {
    throw InputError("high_freq_factor must be more than low_freq_factor");
  }
  rotary.scaling = scaling;
}

/// transformers' defaults, where families differ in them.
struct DecoderDefaults {
  int vocab;
  int mlp_width;
  int positions;
};

/// Layers that are all alike, with RMSNorm, rotary positions, SwiGLU and no biases.
inline ModelSpec read_rotary_decoder(const ConfigJson& config, const DecoderDefaults& usual) {
  ModelSpec model;
  LayerSpec& layer = model.layer_pattern.front();
  AttentionSpec& attention = layer.attention;
  model.layers = config.count("num_hidden_layers", 32);
  attention.heads = config.count("num_attention_heads", 32);
  attention.kv_heads = config.count("num_key_value_heads", attention.heads);
  require_multiple(attention.heads, "num_attention_heads", attention.kv_heads,
                   "num_key_value_heads");
  model.width = config.count("hidden_size", 4096);
  if (!config.has("head_dim"))
    require_multiple(model.width, "hidden_size", attention.heads, "num_attention_heads");
  attention.head_dim = config.count("head_dim", model.width / attention.heads);
  if (attention.head_dim % 2 != 0) {
    throw InputError(
        fmt::format("head_dim {} is odd, and rotary embeddings turn pairs", attention.head_dim));
  }
  layer.feed_forward = {config.count("intermediate_size", usual.mlp_width), Activation::silu, true};
  model.vocab = config.count("vocab_size", usual.vocab);
  model.pad_id = config.row("pad_token_id", model.vocab);
  model.positions = config.count("max_position_embeddings", usual.positions);
  model.tied = config.flag("tie_word_embeddings", false);
  model.final_norm = layer.norm = {NormKind::rms_norm, config.number("rms_norm_eps", 1e-6)};
  RotarySpec& rotary = attention.rotary.emplace();
  rotary.theta = config.number("rope_theta", rotary.theta);
  for (const char* name : {"rope_parameters", "rope_scaling"})
    read_rope(name, config.json().value(name, Json()), model.positions, rotary);
  return model;
}

}  // namespace parorch::families
