#!/usr/bin/env bash
# Writes the references that cover what the *-tiny ones lack. It needs transformers and peft.
set -euo pipefail
cd "$(dirname "$0")"

# reference FOLDER MODEL_TYPE 'CONFIG MEMBERS' [OPTION...]
reference() {
  python3 make_reference.py "$1" "$2" 1 "{\"vocab_size\": 131, \"hidden_size\": 32,
    \"num_attention_heads\": 4, \"num_hidden_layers\": 3, \"max_position_embeddings\": 64, $3}" \
    8 bfloat16 --no-zenflow "${@:4}"
}
grouped='"num_key_value_heads": 2, "intermediate_size": 48'

reference olmo3-yarn olmo3 "$grouped"', "num_hidden_layers": 4, "sliding_window": 7,
  "attention_bias": true, "rope_parameters": {
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    "full_attention": {"rope_type": "yarn", "rope_theta": 20.0, "factor": 4.0, "beta_fast": 2.0,
      "beta_slow": 0.5, "original_max_position_embeddings": 16}}'
reference granite-scaled granite "$grouped"', "tie_word_embeddings": true, "mlp_bias": true,
  "embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.9,
  "logits_scaling": 2.5'
reference llama-biases llama "$grouped"', "attention_bias": true, "mlp_bias": true,
  "hidden_act": "gelu", "rope_parameters": {"rope_type": "yarn", "rope_theta": 20.0, "factor": 4.0,
    "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": false, "beta_fast": 2.0,
    "original_max_position_embeddings": 16}' \
  --lora '{"r": 1, "lora_alpha": 2, "target_modules": ["k_proj", "up_proj", "down_proj"]}'
reference phi3-longrope phi3 "$grouped"', "sliding_window": 11,
  "original_max_position_embeddings": 16, "rope_parameters": {"rope_type": "longrope",
    "rope_theta": 100.0, "partial_rotary_factor": 0.75, "short_factor": [1.0, 1.1, 1.3],
    "long_factor": [1.5, 2.5, 4.0]}' \
  --lora '{"r": 3, "lora_alpha": 4, "use_rslora": true, "target_modules": "all-linear"}'
reference qwen2-sliding qwen2 "$grouped"', "use_sliding_window": true, "sliding_window": 5,
  "max_window_layers": 1,
  "rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}'
reference gpt-neox-serial gpt_neox '"intermediate_size": 48, "use_parallel_residual": false,
  "hidden_act": "relu", "attention_bias": false, "rotary_pct": 0.5' \
  --lora '{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}'
reference gpt2-lora gpt2 '"n_inner": 48, "activation_function": "gelu"' \
  --lora '{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "fan_in_fan_out": true}'

reference qwen2-moe-dense qwen2_moe "$grouped"', "num_experts": 4, "num_experts_per_tok": 2,
  "moe_intermediate_size": 12, "shared_expert_intermediate_size": 20, "mlp_only_layers": [1],
  "use_sliding_window": true, "sliding_window": 9, "max_window_layers": 2' --fused --routing \
  --lora '{"r": 2, "lora_alpha": 2, "target_modules": ["v_proj", "mlp.up_proj",
    "shared_expert.gate_proj", "shared_expert.down_proj"]}'
latent='"num_key_value_heads": 4, "intermediate_size": 48, "kv_lora_rank": 12,
  "qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "first_k_dense_replace": 1, "n_routed_experts": 8,
  "moe_intermediate_size": 8'
reference deepseek-v3-yarn deepseek_v3 "$latent"', "q_lora_rank": null, "v_head_dim": 16,
  "rope_interleave": false, "n_shared_experts": 2, "n_group": 2, "topk_group": 1,
  "num_experts_per_tok": 3, "norm_topk_prob": false, "rope_parameters": {"rope_type": "yarn",
    "rope_theta": 20.0, "factor": 4.0, "mscale": 0.7, "mscale_all_dim": 1.5, "beta_fast": 2.0,
    "original_max_position_embeddings": 16}' --routing
reference deepseek-v3-idle deepseek_v3 "$latent"', "q_lora_rank": 10, "v_head_dim": 4,
  "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2' --idle 3 \
  --lora '{"r": 2, "lora_alpha": 2, "target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa",
    "kv_b_proj", "o_proj", "mlp.gate_proj", "mlp.down_proj", "shared_experts.up_proj"]}'
reference gpt-oss-clamped gpt_oss '"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 6,
  "intermediate_size": 12, "num_local_experts": 4, "num_experts_per_tok": 2' --routing \
  --scale '{"gate_up_proj": 12, "down_proj": 0.05, "sinks": 10}'
