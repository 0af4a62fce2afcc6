// What OLMo 2 and 3 share: norms after the branches only, and over all queries and all keys.
#pragma once

#include "common/model/decoder.hpp"

namespace parorch::families {

inline ModuleNames olmo_names() {
  ModuleNames names = kDecoderNames;
  names.attention_norm = names.mlp_norm = {};
  names.attention_post_norm = "post_attention_layernorm";
  names.mlp_post_norm = "post_feedforward_layernorm";
  return names;
}

inline ModelSpec read_olmo(const ConfigJson& config, const DecoderOptions& options) {
  ModelSpec model = read_decoder(config, options);
  read_attention_bias(config, model);
  LayerSpec& layer = model.layer_pattern.front();
  layer.pre_norm = false;
  layer.post_norm = true;
  layer.attention.qk_norm = QkNorm::all_heads;
  return model;
}

}  // namespace parorch::families
