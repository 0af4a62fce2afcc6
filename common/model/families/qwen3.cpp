// Qwen3: a norm of each head's queries and keys, and perhaps windows in the last layers.
#include "common/model/decoder.hpp"

namespace parorch::families {
namespace {

ModelSpec read_qwen3(const ConfigJson& config) {
  ModelSpec model = read_decoder(config);
  model.layer_pattern.front().attention.qk_norm = QkNorm::per_head;
  read_attention_bias(config, model);
  read_last_layers_windows(config, model);
  return model;
}

}  // namespace

Family qwen3() {
  return {.model_type = "qwen3",
          .title = "Qwen3",
          .architectures = {"Qwen3ForCausalLM"},
          .defaults = decoder_defaults(R"({"vocab_size": 151936, "intermediate_size": 22016,
              "num_key_value_heads": 32, "max_position_embeddings": 32768,
              "sliding_window": 4096, "head_dim": 128})"),
          .read = read_qwen3,
          .names = kDecoderNames,
          .presets = {
              {"qwen3-0.6b", R"({"num_hidden_layers": 28, "num_attention_heads": 16,
                  "num_key_value_heads": 8, "hidden_size": 1024, "intermediate_size": 3072,
                  "max_position_embeddings": 40960, "rope_theta": 1e6,
                  "tie_word_embeddings": true})"},
              {"qwen3-1.7b", R"({"num_hidden_layers": 28, "num_attention_heads": 16,
                  "num_key_value_heads": 8, "hidden_size": 2048, "intermediate_size": 6144,
                  "max_position_embeddings": 40960, "rope_theta": 1e6,
                  "tie_word_embeddings": true})"},
              {"qwen3-4b", R"({"num_hidden_layers": 36, "num_attention_heads": 32,
                  "num_key_value_heads": 8, "hidden_size": 2560, "intermediate_size": 9728,
                  "max_position_embeddings": 40960, "rope_theta": 1e6,
                  "tie_word_embeddings": true})"},
              {"qwen3-8b", R"({"num_hidden_layers": 36, "num_attention_heads": 32,
                  "num_key_value_heads": 8, "hidden_size": 4096, "intermediate_size": 12288,
                  "max_position_embeddings": 40960, "rope_theta": 1e6})"},
              {"qwen3-14b", R"({"num_hidden_layers": 40, "num_attention_heads": 40,
                  "num_key_value_heads": 8, "hidden_size": 5120, "intermediate_size": 17408,
                  "max_position_embeddings": 40960, "rope_theta": 1e6})"},
              {"qwen3-32b", R"({"num_hidden_layers": 64, "num_attention_heads": 64,
                  "num_key_value_heads": 8, "hidden_size": 5120, "intermediate_size": 25600,
                  "max_position_embeddings": 40960, "rope_theta": 1e6})"},
          }};
}

}  // namespace parorch::families
