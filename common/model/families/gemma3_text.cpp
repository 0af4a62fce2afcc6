// Gemma 3: five layers in six have a window and a rotary base of their own, and each head's queries
// and keys have a norm.
#include "common/model/families/gemma.hpp"

namespace parorch::families {
namespace {

ModelSpec read_gemma3_text(const ConfigJson& config) {
  ModelSpec model =
      read_gemma(config, {.activation_key = "hidden_activation", .rotary_by_kind = true});
  model.layer_pattern.front().attention.qk_norm = QkNorm::per_head;
  if (config.has("attn_logit_softcapping"))
    model.notes.emplace_back("attn_logit_softcapping is ignored, as transformers does in Gemma 3");
  const int period = config.count("sliding_window_pattern", 6);
  read_windows(config, model, [period](int layer) { return (layer + 1) % period != 0; });
  read_rotary_by_kind(config, model, config.number("rope_local_base_freq", 1e4));
  return model;
}

}  // namespace

Family gemma3_text() {
  return {.model_type = "gemma3_text",
          .title = "Gemma 3",
          .architectures = {"Gemma3ForCausalLM"},
          .defaults = decoder_defaults(R"({"num_hidden_layers": 26, "num_attention_heads": 8,
              "num_key_value_heads": 4, "hidden_size": 2304, "intermediate_size": 9216,
              "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "pad_token_id": 0,
              "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
              "sliding_window": 4096, "vocab_size": 262208, "max_position_embeddings": 131072,
              "rope_theta": 1e6})"),
          .read = read_gemma3_text,
          .names = gemma_names(),
          .presets =
              {
                  {"gemma3-270m", R"({"num_hidden_layers": 18, "num_attention_heads": 4,
                  "num_key_value_heads": 1, "hidden_size": 640, "intermediate_size": 2048,
                  "vocab_size": 262144, "max_position_embeddings": 32768,
                  "sliding_window": 512})"},
                  {"gemma3-1b", R"({"num_hidden_layers": 26, "num_attention_heads": 4,
                  "num_key_value_heads": 1, "hidden_size": 1152, "intermediate_size": 6912,
                  "vocab_size": 262144, "max_position_embeddings": 32768,
                  "sliding_window": 512})"},
                  {"gemma3-4b", R"({"num_hidden_layers": 34, "num_attention_heads": 8,
                  "num_key_value_heads": 4, "hidden_size": 2560, "intermediate_size": 10240,
                  "sliding_window": 1024, "rope_scaling": {"rope_type": "linear",
                  "factor": 8}})"},
                  {"gemma3-12b", R"({"num_hidden_layers": 48, "num_attention_heads": 16,
                  "num_key_value_heads": 8, "hidden_size": 3840, "intermediate_size": 15360,
                  "sliding_window": 1024, "rope_scaling": {"rope_type": "linear",
                  "factor": 8}})"},
                  {"gemma3-27b", R"({"num_hidden_layers": 62, "num_attention_heads": 32,
                  "num_key_value_heads": 16, "hidden_size": 5376, "intermediate_size": 21504,
                  "head_dim": 128, "query_pre_attn_scalar": 168, "sliding_window": 1024,
                  "rope_scaling": {"rope_type": "linear", "factor": 8}})"},
              },
          .multimodal_types = {"gemma3"}};
}

}  // namespace parorch::families
