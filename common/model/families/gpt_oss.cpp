// gpt-oss: attention sinks, alternating windows, and experts with biases and a clamped SwiGLU.
#include "common/model/moe.hpp"

namespace parorch::families {
namespace {

ModelSpec read_gpt_oss(const ConfigJson& config) {
  config.require("swiglu_limit", {kClampLimit});
  // OpenAI's own name for it, which transformers ignores.
  config.require("experts_per_token", {config.count("num_experts_per_tok")});
  ModelSpec model = read_decoder(config);
  model.layer_pattern.front().attention.sinks = true;
  read_attention_bias(config, model);
  read_windows(config, model, [](int layer) { return layer % 2 == 0; });
  ExpertsSpec experts = read_experts(config, "num_local_experts", "intermediate_size");
  experts.activation = Activation::clamped_swiglu;
  // A softmax over the chosen logits is the softmax over all, normalised.
  experts.bias = experts.router_bias = experts.normalize = true;
  set_experts(model, experts);
  return model;
}

}  // namespace

Family gpt_oss() {
  ModuleNames names = moe_names();
  names.sinks = "self_attn.sinks";
  names.router = "mlp.router";
  names.experts_in_bias = "mlp.experts.gate_up_proj_bias";
  names.experts_out_bias = "mlp.experts.down_proj_bias";
  names.expert_gate = names.expert_up = names.expert_down = {};
  names.interleaved_experts = true;
  return {.model_type = "gpt_oss",
          .title = "gpt-oss",
          .architectures = {"GptOssForCausalLM"},
          .defaults = decoder_defaults(R"({"num_hidden_layers": 36, "num_attention_heads": 64,
              "num_key_value_heads": 8, "head_dim": 64, "hidden_size": 2880,
              "intermediate_size": 2880, "vocab_size": 201088, "max_position_embeddings": 131072,
              "rms_norm_eps": 1e-5, "sliding_window": 128, "attention_bias": true,
              "num_local_experts": 128, "num_experts_per_tok": 4, "experts_per_token": null,
              "rope_theta": 150000, "rope_parameters": {"rope_type": "yarn", "factor": 32,
                  "truncate": false, "original_max_position_embeddings": 4096}})"),
          .read = read_gpt_oss,
          .names = names,
          .presets = {{"gpt-oss-20b", R"({"num_hidden_layers": 24, "num_local_experts": 32})"},
                      {"gpt-oss-120b", "{}"}},
          .aliases = {{"num_experts", "num_local_experts"}}};
}

}  // namespace parorch::families
