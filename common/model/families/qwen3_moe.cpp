// Qwen3-MoE: Qwen3 with routed experts, and a window in every layer or in none.
#include "common/model/moe.hpp"

namespace parorch::families {
namespace {

ModelSpec read_qwen3_moe(const ConfigJson& config) {
  ModelSpec model = read_decoder(config);
  AttentionSpec& attention = model.layer_pattern.front().attention;
  attention.qk_norm = QkNorm::per_head;
  if (config.flag("use_sliding_window", false))
    attention.window = config.count("sliding_window", 0);
  read_attention_bias(config, model);
  read_qwen_experts(config, model, 0);
  return model;
}

}  // namespace

Family qwen3_moe() {
  return {.model_type = "qwen3_moe",
          .title = "Qwen3-MoE",
          .architectures = {"Qwen3MoeForCausalLM"},
          .defaults = decoder_defaults(R"({"num_hidden_layers": 24, "num_key_value_heads": 4,
              "hidden_size": 2048, "intermediate_size": 6144, "vocab_size": 151936,
              "max_position_embeddings": 32768, "sliding_window": 4096, "num_experts": 128,
              "num_experts_per_tok": 8, "moe_intermediate_size": 768})"),
          .read = read_qwen3_moe,
          .names = moe_names(),
          .presets =
              {
                  {"qwen3-30b-a3b", R"({"num_hidden_layers": 48, "head_dim": 128,
                  "max_position_embeddings": 40960, "rope_theta": 1e6, "norm_topk_prob": true})"},
                  {"qwen3-235b-a22b", R"({"num_hidden_layers": 94, "num_attention_heads": 64,
                  "head_dim": 128, "hidden_size": 4096, "intermediate_size": 12288,
                  "moe_intermediate_size": 1536, "max_position_embeddings": 40960,
                  "rope_theta": 1e6, "norm_topk_prob": true})"},
              },
          .aliases = {{"num_local_experts", "num_experts"}}};
}

}  // namespace parorch::families
