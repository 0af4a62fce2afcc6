// Llama 2 and 3: RMSNorm, rotary positions, grouped queries, and SwiGLU.
#include "common/model/decoder.hpp"

namespace parorch::families {
namespace {

ModelSpec read_llama(const ConfigJson& config) {
  config.require("rope_interleaved", {false});
  config.require("sliding_window", {});
  ModelSpec model = read_decoder(config);
  read_attention_bias(config, model);
  read_mlp_bias(config, model);
  return model;
}

}  // namespace

Family llama() {
  return {.model_type = "llama",
          .title = "Llama",
          .architectures = {"LlamaForCausalLM", "LLaMAForCausalLM"},
          .defaults = decoder_defaults("{}"),
          .read = read_llama,
          .names = kDecoderNames,
          .presets =
              {
                  {"llama2-7b", R"({"max_position_embeddings": 4096, "rms_norm_eps": 1e-5})"},
                  {"llama2-13b", R"({"num_hidden_layers": 40, "num_attention_heads": 40,
                  "hidden_size": 5120, "intermediate_size": 13824,
                  "max_position_embeddings": 4096, "rms_norm_eps": 1e-5})"},
                  {"llama3-8b", R"({"num_key_value_heads": 8, "intermediate_size": 14336,
                  "vocab_size": 128256, "max_position_embeddings": 8192, "rope_theta": 5e5,
                  "rms_norm_eps": 1e-5})"},
                  {"llama3.2-1b", R"({"num_hidden_layers": 16, "num_key_value_heads": 8,
                  "hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256,
                  "max_position_embeddings": 131072, "rope_theta": 5e5, "rms_norm_eps": 1e-5,
                  "tie_word_embeddings": true,
                  "rope_scaling": {"rope_type": "llama3", "factor": 32, "low_freq_factor": 1,
                      "high_freq_factor": 4, "original_max_position_embeddings": 8192}})"},
                  {"llama3.2-3b", R"({"num_hidden_layers": 28, "num_attention_heads": 24,
                  "num_key_value_heads": 8, "hidden_size": 3072, "intermediate_size": 8192,
                  "vocab_size": 128256, "max_position_embeddings": 131072, "rope_theta": 5e5,
                  "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
                  "rope_scaling": {"rope_type": "llama3", "factor": 32, "low_freq_factor": 1,
                      "high_freq_factor": 4, "original_max_position_embeddings": 8192}})"},
                  {"llama3-70b", R"({"num_hidden_layers": 80, "num_attention_heads": 64,
                  "num_key_value_heads": 8, "hidden_size": 8192, "intermediate_size": 28672,
                  "vocab_size": 128256, "max_position_embeddings": 8192, "rope_theta": 5e5,
                  "rms_norm_eps": 1e-5})"},
              },
          .multimodal_types = {"llava", "llava_next", "idefics3", "smolvlm"},
          .reserved_presets = 4};
}

}  // namespace parorch::families
