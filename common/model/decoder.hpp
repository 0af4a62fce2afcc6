// The parts from which families read a decoder with rotary embeddings, under the keys and module
// names that most of transformers' models share.
#pragma once

#include <functional>

#include "common/model/family.hpp"

namespace parorch::families {

inline constexpr ModuleNames kDecoderNames = {.prefix = "model.",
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
                                              .final_norm = "norm",
                                              .query_norm = "self_attn.q_norm",
                                              .key_norm = "self_attn.k_norm"};

/// transformers' commonest defaults, but for the family's `differences`, a JSON object.
Json decoder_defaults(std::string_view differences);

struct DecoderOptions {
  const char* activation_key = "hidden_act";
  bool partial_rotary = false;  ///< The family follows `partial_rotary_factor`.
  bool rotary_by_kind = false;  ///< It will call `read_rotary_by_kind`.
};

/// Layers that are all alike, with RMSNorm, rotary embeddings, a gated MLP and no biases.
ModelSpec read_decoder(const ConfigJson& config, const DecoderOptions& options = {});

/// transformers 4 has `rope_theta` and `rope_scaling`; 5 has both in `rope_parameters`.
const char* rope_section_name(const ConfigJson& config);

/// These two change the first layer, so they come before the layers differ.
void read_attention_bias(const ConfigJson& config, ModelSpec& model);
void read_mlp_bias(const ConfigJson& config, ModelSpec& model);

/// Calls `change` for each layer, and leaves the shortest pattern that repeats.
void change_layers(ModelSpec& model, const std::function<void(int, LayerSpec&)>& change);

/// Gives `sliding_window` to the layers that `layer_types` names, or else to those that `slide`.
void read_windows(const ConfigJson& config, ModelSpec& model,
                  const std::function<bool(int)>& slides);

/// Refuses sliding layers unless `use_sliding_window` is on.
void refuse_unused_windows(const ConfigJson& config, const ModelSpec& model);

/// With `use_sliding_window`, the layers from `max_window_layers` on slide.
void read_last_layers_windows(const ConfigJson& config, ModelSpec& model);

/// Once the windows are read. `rope_parameters` has a section for each kind of layer. Before it,
/// `rope_theta` and `rope_scaling` were for the full layers alone.
void read_rotary_by_kind(const ConfigJson& config, ModelSpec& model, double sliding_theta);

}  // namespace parorch::families
