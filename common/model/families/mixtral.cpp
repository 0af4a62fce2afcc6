// Mixtral: Mistral with experts in every layer.
#include "common/model/moe.hpp"

namespace parorch::families {
namespace {

ModelSpec read_mixtral(const ConfigJson& config) {
  config.require("router_jitter_noise", {0});
  ModelSpec model = read_decoder(config);
  model.layer_pattern.front().attention.window = config.count("sliding_window", 0);
  ExpertsSpec experts = read_experts(config, "num_local_experts", "intermediate_size");
  experts.normalize = true;
  set_experts(model, experts);
  return model;
}

}  // namespace

Family mixtral() {
  ModuleNames names = moe_names();
  names.expert_gate = "w1";
  names.expert_up = "w3";
  names.expert_down = "w2";
  names.stored_mlp = "block_sparse_moe";
  return {.model_type = "mixtral",
          .title = "Mixtral",
          .architectures = {"MixtralForCausalLM"},
          .defaults = decoder_defaults(R"({"intermediate_size": 14336, "num_key_value_heads": 8,
              "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
              "num_local_experts": 8, "num_experts_per_tok": 2})"),
          .read = read_mixtral,
          .names = names,
          .presets =
              {
                  {"mixtral-8x7b", R"({"max_position_embeddings": 32768})"},
                  {"mixtral-8x22b", R"({"num_hidden_layers": 56, "num_attention_heads": 48,
                  "hidden_size": 6144, "intermediate_size": 16384,
                  "max_position_embeddings": 65536})"},
              },
          .aliases = {{"num_experts", "num_local_experts"}}};
}

}  // namespace parorch::families
