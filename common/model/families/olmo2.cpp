// OLMo 2: norms after the branches, and over all queries and all keys.
#include "common/model/families/olmo.hpp"

namespace parorch::families {
namespace {

ModelSpec read_olmo2(const ConfigJson& config) { return read_olmo(config, {}); }

}  // namespace

Family olmo2() {
  return {.model_type = "olmo2",
          .title = "OLMo 2",
          .architectures = {"Olmo2ForCausalLM"},
          .defaults = decoder_defaults(R"({"vocab_size": 50304, "pad_token_id": 1,
              "rms_norm_eps": 1e-5})"),
          .read = read_olmo2,
          .names = olmo_names(),
          .presets = {
              {"olmo2-1b", R"({"num_hidden_layers": 16, "num_attention_heads": 16,
                  "hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 100352,
                  "max_position_embeddings": 4096, "rope_theta": 5e5, "rms_norm_eps": 1e-6,
                  "pad_token_id": 100277})"},
              {"olmo2-7b", R"({"vocab_size": 100352, "max_position_embeddings": 4096,
                  "rope_theta": 5e5, "rms_norm_eps": 1e-6, "pad_token_id": 100277})"},
              {"olmo2-13b", R"({"num_hidden_layers": 40, "num_attention_heads": 40,
                  "hidden_size": 5120, "intermediate_size": 13824, "vocab_size": 100352,
                  "max_position_embeddings": 4096, "rope_theta": 5e5, "rms_norm_eps": 1e-6,
                  "pad_token_id": 100277})"},
              {"olmo2-32b", R"({"num_hidden_layers": 64, "num_attention_heads": 40,
                  "num_key_value_heads": 8, "hidden_size": 5120, "intermediate_size": 27648,
                  "vocab_size": 100352, "max_position_embeddings": 4096, "rope_theta": 5e5,
                  "rms_norm_eps": 1e-6, "pad_token_id": 100277})"},
          }};
}

}  // namespace parorch::families
