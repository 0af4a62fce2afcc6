// nanotron's YAML.
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/program/ops/optimizer.hpp"
#include "orchestrator/plan/export_formats.hpp"

namespace parorch {
namespace {

/// They are Qwen2-MoE's, and every rank has them all.
Json nanotron_experts(const ExportJob& job) {
  Json json = {{"layers", Json::array()}};
  for (int i = 0; i < job.model.layers; ++i) {
    const LayerSpec& layer = job.model.layer(i);
    if (!layer.experts) continue;
    const ExpertsSpec& experts = *layer.experts;
    const bool shared = layer.feed_forward.width > 0;
    job.require(!experts.normalize && !experts.sigmoid && experts.shared_gate == shared,
                fmt::format("the router of {}", job.model.name), "plan with --stack megatron");
    json["layers"].push_back(i);
    json.update({{"num_experts", experts.count},
                 {"top_k", experts.top_k},
                 {"moe_intermediate_size", experts.width},
                 {"enable_shared_expert", shared},
                 {"shared_expert_intermediate_size", layer.feed_forward.width}});
  }
  return json;
}

/// What only nanotron's Qwen2 has. Its Llama serves where this is empty.
Json nanotron_qwen_fields(const ExportJob& job) {
  const ModelSpec& model = job.model;
  const AttentionSpec& attention = model.layer(0).attention;
  Json fields = Json::object();
  if (attention.qkv_bias) fields["attention_bias"] = true;
  if (attention.window > 0) fields["sliding_window_size"] = attention.window;
  if (model.has_experts()) fields["moe_config"] = nanotron_experts(job);
  if (job.config.cp > 1) {
    fields["_attn_implementation"] = "llama3_ring_attention";
    fields["ring_attn_heads_k_stride"] = 1;
  }
  int period = 0;
  for (int i = model.layers; i > 0; --i) period = model.layer(i - 1).attention.rotary ? period : i;
  if (period > 0) fields["no_rope_layer"] = period;
  for (int i = 0; i < model.layers; ++i) {
    const AttentionSpec& other = model.layer(i).attention;
    const bool unrotated = period > 0 && (i + 1) % period == 0;
    job.require(other.window == attention.window && other.rotary.has_value() != unrotated &&
                    model.layers % std::max(period, 1) == 0,
                fmt::format("the pattern of {}'s layers", model.name), "plan for another stack");
  }
  return fields;
}

Json nanotron_model(const ExportJob& job, Export& exported) {
  using enum ModelFeature;
  job.require_features({qkv_bias, window, unrotated_layers, experts});
  const ModelSpec& model = job.model;
  const LayerSpec& layer = model.layer(0);
  const RotarySpec rotary = layer.attention.rotary.value_or(RotarySpec());
  const auto dense =
      std::ranges::find_if(model.layer_pattern, [](const LayerSpec& l) { return !l.experts; });
  const Json qwen = nanotron_qwen_fields(job);
  Json json = {{qwen.empty() ? "is_llama_config" : "is_qwen2_config", true},
               {"num_hidden_layers", model.layers},
               {"hidden_size", model.width},
               {"intermediate_size",
                (dense == model.layer_pattern.end() ? layer : *dense).feed_forward.width},
               {"num_attention_heads", layer.attention.heads},
               {"num_key_value_heads", layer.attention.kv_heads},
               {"hidden_act", "silu"},
               {"vocab_size", model.vocab},
               {"max_position_embeddings", job.config.seq},
               {"rms_norm_eps", layer.norm.eps},
               {"rope_theta", rotary.theta},
               {"tie_word_embeddings", model.tied}};
  json.update(qwen);
  if (rotary.scaling)
    exported.notes.emplace_back("nanotron does not scale rotary frequencies, as this model does.");
  return json;
}

Json nanotron_optimizer(const Config& config) {
  return {
      {"zero_stage", config.shards() ? 1 : 0},
      {"accumulate_grad_in_fp32", config.grad_dtype == DType::fp32 && config.dtype == DType::bf16},
      {"clip_grad", config.clip > 0 ? Json(config.clip) : Json()},
      {"weight_decay", config.weight_decay},
      {"optimizer_factory",
       {{"name", "adamW"},
        {"adam_beta1", op::AdamW::kBeta1},
        {"adam_beta2", op::AdamW::kBeta2},
        {"adam_eps", op::AdamW::kEps},
        {"torch_adam_is_fused", true}}},
      {"learning_rate_scheduler",
       {{"learning_rate", config.lr},
        {"min_decay_lr", config.lr},
        {"lr_warmup_steps", 0},
        {"lr_warmup_style", "constant"},
        {"lr_decay_style", "linear"}}}};
}

void require_nanotron_layout(const ExportJob& job) {
  const Config& config = job.config;
  job.refuse_keys({"ep", "virtual_stages", "pipeline_schedule", "recompute_layers", "offload",
                   "capacity_factor", "router_loss", "lora_rank", "tokens"});
  job.require(job.config.zero_stage() <= 1, "ZeRO above stage 1", "plan with --strategy zero1");
  job.require(job.shard_groups() == 1, "hybrid sharding", "plan with --shard-ranks all");
  job.require(config.dtype == DType::bf16 && !config.fp8, "any dtype but bf16",
              "plan with --dtype bf16");
  job.require(config.recompute != Recompute::selective, "recompute selective",
              "plan with --recompute full or none");
  const int kv_heads = job.model.layer(0).attention.kv_heads;
  job.require(kv_heads % config.tp == 0,
              fmt::format("tp {} over {} key-value heads", config.tp, kv_heads), "lower --tp");
  job.require(config.microbatches() >= config.pp - 1, "fewer microbatches than pp - 1",
              "raise --global-batch");
}

}  // namespace

Export export_nanotron(const ExportJob& job) {
  const Config& config = job.config;
  Export exported;
  const Json model = nanotron_model(job, exported);
  require_nanotron_layout(job);
  const Json data = {{"dataset", nullptr}, {"seed", config.seed}};
  const Json yaml = {
      {"general", {{"project", "parorch"}, {"run", "%date_%jobid"}, {"seed", config.seed}}},
      {"parallelism",
       {{"dp", config.dp()},
        {"tp", config.tp},
        {"pp", config.pp},
        {"context_parallel_size", config.cp},
        {"pp_engine", "1f1b"},
        {"tp_mode", config.sequence_parallel ? "REDUCE_SCATTER" : "ALL_REDUCE"},
        {"tp_linear_async_communication", config.sequence_parallel && config.overlap},
        {"recompute_layer", config.recompute == Recompute::full}}},
      {"tokens",
       {{"sequence_length", config.seq},
        {"micro_batch_size", config.micro_batch},
        {"batch_accumulation_per_replica", config.microbatches()},
        {"train_steps", job.steps()}}},
      {"model",
       {{"dtype", "bfloat16"},
        {"make_vocab_size_divisible_by", 1},
        {"ddp_bucket_cap_mb", std::max(1, static_cast<int>(config.bucket_mb))},
        {"init_method", {{"std", job.model.init_std}}},
        {"model_config", model}}},
      {"optimizer", nanotron_optimizer(config)},
      {"data_stages",
       Json::array({{{"name", "train"}, {"start_training_step", 1}, {"data", data}}})},
      {"checkpoints",
       {{"checkpoints_path", "checkpoints"},
        {"checkpoint_interval", 1000},
        {"save_final_state", false}}},
      {"logging", {{"log_level", "info"}, {"iteration_step_info_interval", 1}}}};
  exported.files = {{"nanotron.yaml", yaml_file_text(yaml)}};
  exported.launch = {.setup = {"export CUDA_DEVICE_MAX_CONNECTIONS=1"},
                     .command = torchrun_command(
                         job, {R"("${NANOTRON:?must name a checkout of nanotron}/run_train.py")",
                               R"(--config-file "$files/nanotron.yaml")"})};
  exported.notes.emplace_back(
      "Set NANOTRON to a checkout of nanotron. It trains on random tokens until data_stages names "
      "a dataset.");
  return exported;
}

}  // namespace parorch
