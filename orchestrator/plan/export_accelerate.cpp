// Accelerate's YAML, for FSDP2, or for DDP where nothing is sharded.
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "orchestrator/plan/export_formats.hpp"

namespace parorch {
namespace {

bool needs_fsdp(const Config& config) {
  return config.shards() || config.tp * config.cp > 1 || config.offload != Offload::none;
}

Json accelerate_config(const ExportJob& job) {
  const Config& config = job.config;
  const char* unsharded = config.ranks > 1 ? "MULTI_GPU" : "NO";
  const char* precision = config.dtype == DType::bf16 ? "bf16" : "no";
  Json yaml = {{"compute_environment", "LOCAL_MACHINE"},
               {"distributed_type", needs_fsdp(config) ? "FSDP" : unsharded},
               {"mixed_precision", config.fp8 ? "fp8" : precision},
               {"num_machines", config.nodes},
               {"num_processes", config.ranks},
               {"machine_rank", 0},
               {"rdzv_backend", config.nodes > 1 ? "c10d" : "static"},
               {"same_network", config.nodes == 1},
               {"use_cpu", false}};
  if (config.fp8) yaml["fp8_config"] = {{"backend", "AO"}};
  if (!needs_fsdp(config)) return yaml;
  yaml["fsdp_config"] = {{"fsdp_version", 2},
                         {"fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP"},
                         {"fsdp_reshard_after_forward", config.strategy == Strategy::zero3},
                         {"fsdp_activation_checkpointing",
                          config.recompute == Recompute::full && !config.recompute_layers},
                         {"fsdp_offload_params", config.offload == Offload::optimizer},
                         {"fsdp_cpu_ram_efficient_loading", config.tp == 1},
                         {"fsdp_state_dict_type", "SHARDED_STATE_DICT"}};
  if (config.tp * config.cp * job.shard_groups() > 1) {
    yaml["parallelism_config"] = {
        {"parallelism_config_dp_replicate_size", job.shard_groups()},
        {"parallelism_config_dp_shard_size", config.shard_group_size() / config.cp},
        {"parallelism_config_tp_size", config.tp},
        {"parallelism_config_cp_size", config.cp}};
  }
  return yaml;
}

}  // namespace

Export export_accelerate(const ExportJob& job) {
  const Config& config = job.config;
  job.refuse_keys({"pp", "ep", "sequence_parallel", "capacity_factor", "router_loss"});
  job.require(config.strategy != Strategy::zero1, "zero1, since FSDP also shards gradients",
              "plan with --strategy zero2");
  job.require(config.offload != Offload::zenflow, "ZenFlow", "plan with --offload optimizer");
  job.require(config.shards() || !needs_fsdp(config) || config.dp_cp() == 1,
              "tp, cp or offload without sharding", "plan with --strategy zero3");
  const int shard = config.shard_group_size();
  job.require(shard % config.cp == 0 &&
                  (job.shard_groups() == 1 || shard > config.cp || config.tp * config.cp == 1),
              fmt::format("shard_ranks {} beside tp {} and cp {}", shard, config.tp, config.cp),
              "make it cp times 2 or more");
  Export exported{{{"accelerate.yaml", yaml_file_text(accelerate_config(job))}}};
  if (config.offload == Offload::optimizer)
    exported.notes.emplace_back("FSDP offloads weights and gradients along with the optimizer.");
  std::vector<std::string> command = {
      R"(accelerate launch --config_file "$files/accelerate.yaml")"};
  if (config.nodes > 1)
    command.emplace_back(R"(--main_process_ip "$MASTER_ADDR" --main_process_port "$MASTER_PORT")");
  std::ranges::move(
      add_train_script(job, exported,
                       config.tp * config.cp > 1
                           ? "follows Accelerate's parallelism_config, as Trainer does"
                           : ""),
      std::back_inserter(command));
  exported.launch.command = std::move(command);
  return exported;
}

}  // namespace parorch
