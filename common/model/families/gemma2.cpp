// Gemma 2: a window in every other layer, and soft caps on scores and logits.
#include "common/model/families/gemma.hpp"

namespace parorch::families {
namespace {

ModelSpec read_gemma2(const ConfigJson& config) {
  ModelSpec model = read_gemma(config, {.activation_key = "hidden_activation"});
  model.layer_pattern.front().attention.soft_cap = config.number("attn_logit_softcapping", 0);
  read_windows(config, model, [](int layer) { return layer % 2 == 0; });
  return model;
}

}  // namespace

Family gemma2() {
  return {.model_type = "gemma2",
          .title = "Gemma 2",
          .architectures = {"Gemma2ForCausalLM"},
          .defaults = decoder_defaults(R"({"num_hidden_layers": 26, "num_attention_heads": 8,
              "num_key_value_heads": 4, "hidden_size": 2304, "intermediate_size": 9216,
              "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "pad_token_id": 0,
              "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
              "sliding_window": 4096, "vocab_size": 256000, "max_position_embeddings": 8192,
              "attn_logit_softcapping": 50, "final_logit_softcapping": 30})"),
          .read = read_gemma2,
          .names = gemma_names(),
          .presets = {
              {"gemma2-2b", R"({})"},
              {"gemma2-9b", R"({"num_hidden_layers": 42, "num_attention_heads": 16,
                  "num_key_value_heads": 8, "hidden_size": 3584, "intermediate_size": 14336})"},
              {"gemma2-27b", R"({"num_hidden_layers": 46, "num_attention_heads": 32,
                  "num_key_value_heads": 16, "hidden_size": 4608, "intermediate_size": 36864,
                  "head_dim": 128, "query_pre_attn_scalar": 144})"},
          }};
}

}  // namespace parorch::families
