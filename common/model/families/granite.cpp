// Granite: multipliers on the embedding, the scores, the branches and the logits.
#include "common/model/decoder.hpp"

namespace parorch::families {
namespace {

ModelSpec read_granite(const ConfigJson& config) {
  ModelSpec model = read_decoder(config);
  read_attention_bias(config, model);
  read_mlp_bias(config, model);
  LayerSpec& layer = model.layer_pattern.front();
  layer.attention.scale = config.number("attention_multiplier", 1);
  layer.residual_scale = config.number("residual_multiplier", 1);
  model.embedding_scale = config.number("embedding_multiplier", 1);
  model.logit_scale = 1 / config.number("logits_scaling", 1);
  return model;
}

}  // namespace

Family granite() {
  return {.model_type = "granite",
          .title = "Granite",
          .architectures = {"GraniteForCausalLM"},
          .defaults = decoder_defaults(R"({})"),
          .read = read_granite,
          .names = kDecoderNames,
          .presets = {
              {"granite-2b", R"({"num_hidden_layers": 40, "num_attention_heads": 32,
                  "num_key_value_heads": 8, "hidden_size": 2048, "intermediate_size": 8192,
                  "vocab_size": 49159, "max_position_embeddings": 131072,
                  "rope_theta": 10000000, "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
                  "pad_token_id": 0, "embedding_multiplier": 12, "residual_multiplier": 0.22,
                  "attention_multiplier": 0.015625, "logits_scaling": 8})"},
              {"granite-8b", R"({"num_hidden_layers": 40, "num_attention_heads": 32,
                  "num_key_value_heads": 8, "hidden_size": 4096, "intermediate_size": 12800,
                  "vocab_size": 49159, "max_position_embeddings": 131072,
                  "rope_theta": 10000000, "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
                  "pad_token_id": 0, "embedding_multiplier": 12, "residual_multiplier": 0.22,
                  "attention_multiplier": 0.0078125, "logits_scaling": 16})"},
          }};
}

}  // namespace parorch::families
