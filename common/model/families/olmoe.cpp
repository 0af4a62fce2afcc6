// OLMoE: experts in every layer, and norms over all queries and all keys.
#include "common/model/moe.hpp"

namespace parorch::families {
namespace {

ModelSpec read_olmoe(const ConfigJson& config) {
  config.require("clip_qkv", {});
  ModelSpec model = read_decoder(config);
  model.layer_pattern.front().attention.qk_norm = QkNorm::all_heads;
  read_attention_bias(config, model);
  ExpertsSpec experts = read_experts(config, "num_experts", "intermediate_size");
  experts.normalize = config.flag("norm_topk_prob", false);
  set_experts(model, experts);
  return model;
}

}  // namespace

Family olmoe() {
  return {.model_type = "olmoe",
          .title = "OLMoE",
          .architectures = {"OlmoeForCausalLM"},
          .defaults = decoder_defaults(R"({"num_hidden_layers": 16, "num_attention_heads": 16,
              "hidden_size": 2048, "intermediate_size": 2048, "vocab_size": 50304,
              "max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "pad_token_id": 1,
              "num_experts": 64, "num_experts_per_tok": 8})"),
          .read = read_olmoe,
          .names = moe_names(),
          .presets = {{"olmoe-1b-7b", R"({"intermediate_size": 1024})"}},
          .aliases = {{"num_local_experts", "num_experts"}}};
}

}  // namespace parorch::families
