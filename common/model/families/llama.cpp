// Llama 2 and 3: RMSNorm, rotary positions, grouped queries, SwiGLU, and no biases.
#include "common/model/families/shared.hpp"

namespace parorch::families {
namespace {

ModelSpec read_llama(const ConfigJson& config) {
  config.require("architectures",
                 {Json::array({"LlamaForCausalLM"}), Json::array({"LLaMAForCausalLM"})});
  config.require("hidden_act", {"silu", "swish"});
  for (const char* name : {"attention_bias", "mlp_bias", "rope_interleaved"})
    config.require(name, {false});
  config.require("partial_rotary_factor", {1});
  config.require("sliding_window", {});
  return read_rotary_decoder(config, {.vocab = 32000, .mlp_width = 11008, .positions = 2048});
}

}  // namespace

Family llama() {
  return {.model_type = "llama",
          .title = "Llama",
          .read = read_llama,
          .names = kUsualNames,
          .presets = {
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
          }};
}

}  // namespace parorch::families
