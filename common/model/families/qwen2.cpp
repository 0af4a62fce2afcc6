// Qwen2 and 2.5: biases on the queries, keys and values, and perhaps windows in the last layers.
#include "common/model/decoder.hpp"

namespace parorch::families {
namespace {

ModelSpec read_qwen2(const ConfigJson& config) {
  ModelSpec model = read_decoder(config);
  model.layer_pattern.front().attention.qkv_bias = true;
  read_last_layers_windows(config, model);
  return model;
}

}  // namespace

Family qwen2() {
  return {.model_type = "qwen2",
          .title = "Qwen2",
          .architectures = {"Qwen2ForCausalLM"},
          .defaults = decoder_defaults(R"({"vocab_size": 151936, "intermediate_size": 22016,
              "num_key_value_heads": 32, "max_position_embeddings": 32768,
              "sliding_window": 4096})"),
          .read = read_qwen2,
          .names = kDecoderNames,
          .presets =
              {
                  {"qwen2.5-0.5b", R"({"num_hidden_layers": 24, "num_attention_heads": 14,
                  "num_key_value_heads": 2, "hidden_size": 896, "intermediate_size": 4864,
                  "rope_theta": 1e6, "tie_word_embeddings": true})"},
                  {"qwen2.5-1.5b", R"({"num_hidden_layers": 28, "num_attention_heads": 12,
                  "num_key_value_heads": 2, "hidden_size": 1536, "intermediate_size": 8960,
                  "max_position_embeddings": 131072, "rope_theta": 1e6,
                  "tie_word_embeddings": true})"},
                  {"qwen2.5-3b", R"({"num_hidden_layers": 36, "num_attention_heads": 16,
                  "num_key_value_heads": 2, "hidden_size": 2048, "intermediate_size": 11008,
                  "rope_theta": 1e6, "tie_word_embeddings": true})"},
                  {"qwen2.5-7b", R"({"num_hidden_layers": 28, "num_attention_heads": 28,
                  "num_key_value_heads": 4, "hidden_size": 3584, "intermediate_size": 18944,
                  "vocab_size": 152064, "max_position_embeddings": 131072, "rope_theta": 1e6})"},
                  {"qwen2.5-14b", R"({"num_hidden_layers": 48, "num_attention_heads": 40,
                  "num_key_value_heads": 8, "hidden_size": 5120, "intermediate_size": 13824,
                  "vocab_size": 152064, "max_position_embeddings": 131072, "rope_theta": 1e6,
                  "rms_norm_eps": 1e-5})"},
                  {"qwen2.5-32b", R"({"num_hidden_layers": 64, "num_attention_heads": 40,
                  "num_key_value_heads": 8, "hidden_size": 5120, "intermediate_size": 27648,
                  "vocab_size": 152064, "max_position_embeddings": 131072, "rope_theta": 1e6,
                  "rms_norm_eps": 1e-5})"},
                  {"qwen2.5-72b", R"({"num_hidden_layers": 80, "num_attention_heads": 64,
                  "num_key_value_heads": 8, "hidden_size": 8192, "intermediate_size": 29568,
                  "vocab_size": 152064, "max_position_embeddings": 131072, "rope_theta": 1e6,
                  "rms_norm_eps": 1e-5})"},
              },
          .multimodal_types = {"llava_onevision", "internvl"}};
}

}  // namespace parorch::families
