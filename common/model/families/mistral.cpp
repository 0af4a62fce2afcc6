// Mistral: a window in every layer, or in none.
#include "common/model/decoder.hpp"

namespace parorch::families {
namespace {

ModelSpec read_mistral(const ConfigJson& config) {
  ModelSpec model = read_decoder(config);
  // With `layer_types`, transformers loads it as Ministral, which follows them.
  read_windows(config, model, [&](int) { return config.has("sliding_window"); });
  return model;
}

}  // namespace

Family mistral() {
  return {.model_type = "mistral",
          .title = "Mistral",
          .architectures = {"MistralForCausalLM"},
          .defaults = decoder_defaults(R"({"intermediate_size": 14336,
              "num_key_value_heads": 8, "max_position_embeddings": 131072,
              "sliding_window": 4096})"),
          .read = read_mistral,
          .names = kDecoderNames,
          .presets =
              {
                  {"mistral-7b", R"({"max_position_embeddings": 32768, "rms_norm_eps": 1e-5})"},
                  {"mistral-nemo-12b", R"({"num_hidden_layers": 40, "num_attention_heads": 32,
                  "num_key_value_heads": 8, "hidden_size": 5120, "intermediate_size": 14336,
                  "head_dim": 128, "vocab_size": 131072, "sliding_window": null,
                  "rope_theta": 1e6, "rms_norm_eps": 1e-5})"},
                  {"mistral-small-24b", R"({"num_hidden_layers": 40, "num_attention_heads": 32,
                  "num_key_value_heads": 8, "hidden_size": 5120, "intermediate_size": 32768,
                  "head_dim": 128, "vocab_size": 131072, "max_position_embeddings": 32768,
                  "sliding_window": null, "rope_theta": 100000000, "rms_norm_eps": 1e-5})"},
              },
          .multimodal_types = {"mistral3"}};
}

}  // namespace parorch::families
