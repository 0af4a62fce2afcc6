// DeepSeek-V3 and R1: latent attention, dense first layers, and then shared experts beside routed
// ones, which a sigmoid router chooses within the best groups.
#include <fmt/format.h>

#include "common/base/error.hpp"
#include "common/model/moe.hpp"

namespace parorch::families {
namespace {

/// What YaRN's `mscale_all_dim` multiplies the queries and the keys by.
double all_dim_magnitude(const ConfigJson& config, const RotarySpec& rotary) {
  if (!rotary.scaling || rotary.scaling->factor <= 1) return 1;
  const ConfigJson rope(config.json()[rope_section_name(config)]);
  if (!rope.has("mscale_all_dim") || rope.json()["mscale_all_dim"] == 0) return 1;
  return 0.1 * rope.number("mscale_all_dim", 0) * std::log(rotary.scaling->factor) + 1;
}

/// So far, `attention` has only the rotated part of each head.
void read_latent(const ConfigJson& config, AttentionSpec& attention) {
  config.require("attention_bias", {false});
  config.require("num_key_value_heads", {attention.heads});
  attention.latent = {.query_rank = config.count("q_lora_rank", 0),
                      .kv_rank = config.count("kv_lora_rank"),
                      .rope_dim = attention.head_dim,
                      .interleaved = config.flag("rope_interleave", false)};
  RotarySpec rotary = attention.rotary.value_or(RotarySpec());
  rotary.unrotated = config.count("qk_nope_head_dim");
  attention.rotary = rotary;
  attention.head_dim += rotary.unrotated;
  attention.value_dim = config.count("v_head_dim");
  if (const double magnitude = all_dim_magnitude(config, rotary); magnitude != 1)
    attention.scale = magnitude * magnitude / std::sqrt(attention.head_dim);
}

ExpertsSpec read_grouped_experts(const ConfigJson& config) {
  config.require("scoring_func", {"sigmoid"});
  config.require("topk_method", {"noaux_tc"});
  ExpertsSpec experts = read_experts(config, "n_routed_experts", "moe_intermediate_size");
  experts.sigmoid = experts.selection_bias = true;
  experts.normalize = config.flag("norm_topk_prob", false);
  experts.scale = config.number("routed_scaling_factor", 1);
  experts.groups = config.count("n_group");
  experts.top_groups = config.count("topk_group");
  require_multiple(experts.count, "n_routed_experts", experts.groups, "n_group");
  const int group_size = experts.count / experts.groups;
  if (group_size < 2) {
    throw InputError(
        fmt::format("n_group {} leaves one expert in a group, which is scored by its best two",
                    experts.groups));
  }
  if (experts.top_groups > experts.groups) {
    throw InputError(
        fmt::format("topk_group {} is more than n_group {}", experts.top_groups, experts.groups));
  }
  if (experts.top_k > experts.top_groups * group_size) {
    throw InputError(
        fmt::format("num_experts_per_tok {} is more than the {} experts that topk_group {} holds",
                    experts.top_k, experts.top_groups * group_size, experts.top_groups));
  }
  return experts;
}

ModelSpec read_deepseek_v3(const ConfigJson& config) {
  Json json = config.json();
  json["head_dim"] = config.count("qk_rope_head_dim");
  if (json["head_dim"].get<int>() % 2 != 0)
    throw InputError("qk_rope_head_dim is odd; RoPE needs an even size");
  ModelSpec model = read_decoder(ConfigJson(json));
  read_latent(config, model.layer_pattern.front().attention);
  const ExpertsSpec experts = read_grouped_experts(config);
  const int shared = config.count("n_shared_experts", 1, 0);
  if (std::int64_t{shared} * experts.width > 1 << 24)
    throw InputError(fmt::format("n_shared_experts {} makes too wide an MLP; lower it", shared));
  const int dense = config.count("first_k_dense_replace", 3, 0);
  set_experts(model, experts, shared * experts.width, [dense](int at) { return at >= dense; });
  model.prediction_layers = config.count("num_nextn_predict_layers", 1, 0);
  return model;
}

}  // namespace

Family deepseek_v3() {
  ModuleNames names = moe_names();
  names.query_down = "self_attn.q_a_proj";
  names.query_norm = "self_attn.q_a_layernorm";
  names.query_up = "self_attn.q_b_proj";
  names.kv_down = "self_attn.kv_a_proj_with_mqa";
  names.key_norm = "self_attn.kv_a_layernorm";
  names.kv_up = "self_attn.kv_b_proj";
  names.selection_bias = "mlp.gate.e_score_correction_bias";
  names.shared_expert_gate = "mlp.shared_experts.gate_proj";
  names.shared_expert_up = "mlp.shared_experts.up_proj";
  names.shared_expert_down = "mlp.shared_experts.down_proj";
  return {.model_type = "deepseek_v3",
          .title = "DeepSeek-V3",
          .architectures = {"DeepseekV3ForCausalLM"},
          .defaults = decoder_defaults(R"({"num_hidden_layers": 61, "num_attention_heads": 128,
              "num_key_value_heads": 128, "hidden_size": 7168, "intermediate_size": 18432,
              "vocab_size": 129280, "max_position_embeddings": 4096, "q_lora_rank": 1536,
              "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128,
              "v_head_dim": 128, "rope_interleave": true, "n_routed_experts": 256,
              "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
              "n_group": 8, "topk_group": 4, "norm_topk_prob": true,
              "routed_scaling_factor": 2.5})"),
          .read = read_deepseek_v3,
          .names = names,
          .presets = {{"deepseek-v3", R"({"max_position_embeddings": 163840, "rope_scaling": {
              "type": "yarn", "factor": 40, "original_max_position_embeddings": 4096,
              "mscale": 1, "mscale_all_dim": 1}})"}},
          .aliases = {{"num_local_experts", "n_routed_experts"},
                      {"num_mtp_layers", "num_nextn_predict_layers"}},
          .has_obsolete_code = true};
}

}  // namespace parorch::families
