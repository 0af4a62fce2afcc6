// Qwen1.5-MoE and Qwen2-MoE: Qwen2 with routed experts, and a shared one behind a gate.
#include "common/model/moe.hpp"

namespace parorch::families {
namespace {

ModelSpec read_qwen2_moe(const ConfigJson& config) {
  ModelSpec model = read_decoder(config);
  model.layer_pattern.front().attention.qkv_bias = config.flag("qkv_bias", true);
  // Unlike Qwen2's, every other one of the first layers slides.
  const int end =
      config.flag("use_sliding_window", false) ? config.count("max_window_layers", 28, 0) : 0;
  read_windows(config, model, [end](int layer) { return layer % 2 == 0 && layer < end; });
  refuse_unused_windows(config, model);
  read_qwen_experts(config, model, config.count("shared_expert_intermediate_size"));
  return model;
}

}  // namespace

Family qwen2_moe() {
  ModuleNames names = moe_names();
  names.shared_gate = "mlp.shared_expert_gate";
  names.shared_expert_gate = "mlp.shared_expert.gate_proj";
  names.shared_expert_up = "mlp.shared_expert.up_proj";
  names.shared_expert_down = "mlp.shared_expert.down_proj";
  return {.model_type = "qwen2_moe",
          .title = "Qwen2-MoE",
          .architectures = {"Qwen2MoeForCausalLM"},
          .defaults = decoder_defaults(R"({"num_hidden_layers": 24, "num_attention_heads": 16,
              "num_key_value_heads": 16, "hidden_size": 2048, "intermediate_size": 5632,
              "vocab_size": 151936, "max_position_embeddings": 32768, "sliding_window": 4096,
              "num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408,
              "shared_expert_intermediate_size": 5632})"),
          .read = read_qwen2_moe,
          .names = names,
          .presets = {
              {"qwen1.5-moe-a2.7b", R"({"max_position_embeddings": 8192, "rope_theta": 1e6})"},
              {"qwen2-57b-a14b", R"({"num_hidden_layers": 28, "num_attention_heads": 28,
                  "num_key_value_heads": 4, "hidden_size": 3584, "intermediate_size": 18944,
                  "max_position_embeddings": 131072, "rope_theta": 1e6, "num_experts": 64,
                  "num_experts_per_tok": 8, "moe_intermediate_size": 2560,
                  "shared_expert_intermediate_size": 20480})"},
          }};
}

}  // namespace parorch::families
