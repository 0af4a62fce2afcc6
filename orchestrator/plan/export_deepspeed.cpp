// DeepSpeed's JSON.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/model/family.hpp"
#include "common/program/ops/optimizer.hpp"
#include "orchestrator/plan/export_formats.hpp"

namespace parorch {

Json deepspeed_config(const Config& config) {
  const int stage = config.zero_stage();
  const Json adamw = {{"lr", config.lr},
                      {"betas", {op::AdamW::kBeta1, op::AdamW::kBeta2}},
                      {"eps", op::AdamW::kEps},
                      {"weight_decay", config.weight_decay}};
  Json zero = {{"stage", stage}, {"overlap_comm", config.overlap}};
  if (config.offload != Offload::none) {
    zero["stage"] = std::max(stage, 1);  // DeepSpeed offloads only under ZeRO.
    zero["offload_optimizer"] = {{"device", "cpu"}, {"pin_memory", config.pin_memory}};
  }
  if (config.offload == Offload::zenflow) {
    zero["zenflow"] = {{"topk_ratio", config.topk_ratio},
                       {"select_strategy", "step"},
                       {"select_interval", config.select_interval},
                       {"update_interval", config.update_interval},
                       {"full_warm_up_rounds", config.full_warm_up_rounds},
                       {"overlap_step", config.overlap_step}};
  }
  Json json = {
      {"train_batch_size", config.global_batch},
      {"train_micro_batch_size_per_gpu", config.micro_batch},
      {"gradient_accumulation_steps", config.microbatches()},
      {"gradient_clipping", config.clip},
      {"bf16", {{"enabled", config.dtype == DType::bf16}}},
      {"data_types", {{"grad_accum_dtype", config.grad_dtype == DType::bf16 ? "bf16" : "fp32"}}},
      {"optimizer", {{"type", "AdamW"}, {"params", adamw}}},
      {"zero_optimization", zero}};
  if (config.tp > 1) {
    json["tensor_parallel"] = {{"autotp_size", config.tp}};
    json.erase("train_batch_size");  // DeepSpeed would check it as if each rank were a replica.
  }
  if (config.cp > 1) json["sequence_parallel_size"] = config.cp;
  if (config.ep > 1) json["expert_parallel"] = {{"enabled", true}, {"autoep_size", config.ep}};
  return json;
}

Export export_deepspeed(const ExportJob& job) {
  const Config& config = job.config;
  job.refuse_keys({"pp", "sequence_parallel", "capacity_factor", "router_loss"});
  job.require(!config.fp8, "dtype fp8", "plan with --dtype bf16");
  job.require(job.shard_groups() == 1, "hybrid sharding, since DeepSpeed has dropped MiCS",
              "plan with --shard-ranks all");
  job.require(config.tp == 1 || (config.cp == 1 && config.ep == 1), "tp beside cp or ep",
              "plan with --tp 1");
  const std::string& family = job.model.family->model_type;
  job.require(config.tp == 1 || family != "gpt2", "tp for GPT-2, which AutoTP does not split",
              "plan with --tp 1");
  constexpr std::array kAutoEpFamilies = {"mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3"};
  job.require(config.ep == 1 || std::ranges::count(kAutoEpFamilies, family) > 0,
              "ep for " + job.model.family->title + ", which AutoEP does not know",
              "plan with --ep 1");
  Export exported{{{"ds_config.json", json_file_text(deepspeed_config(config))}}};
  std::vector<std::string> program = add_train_script(
      job, exported, config.cp > 1 ? "splits sequences with DeepSpeed's Ulysses" : "");
  program.emplace_back(R"(--deepspeed "$files/ds_config.json")");
  exported.launch.command = torchrun_command(job, program);
  return exported;
}

}  // namespace parorch
