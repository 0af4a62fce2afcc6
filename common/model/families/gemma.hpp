// What Gemma 2 and 3 share: norms before and after each branch, which scale by 1 + weight.
#pragma once

#include "common/model/decoder.hpp"

namespace parorch::families {

inline ModuleNames gemma_names() {
  ModuleNames names = kDecoderNames;
  names.attention_post_norm = "post_attention_layernorm";
  names.mlp_norm = "pre_feedforward_layernorm";
  names.mlp_post_norm = "post_feedforward_layernorm";
  return names;
}

inline ModelSpec read_gemma(const ConfigJson& config, const DecoderOptions& options) {
  config.require("use_bidirectional_attention", {false});
  ModelSpec model = read_decoder(config, options);
  read_attention_bias(config, model);
  LayerSpec& layer = model.layer_pattern.front();
  model.final_norm.zero_centered = layer.norm.zero_centered = true;
  layer.post_norm = true;
  layer.attention.scale = 1 / std::sqrt(config.number("query_pre_attn_scalar", 1));
  model.embedding_scale = std::sqrt(model.width);
  model.logit_soft_cap = config.number("final_logit_softcapping", 0);
  return model;
}

}  // namespace parorch::families
