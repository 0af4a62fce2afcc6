// Megatron-LM's arguments for pretrain_gpt.py.
#include <fmt/format.h>

#include <algorithm>

#include "common/base/words.hpp"
#include "common/config/stack.hpp"
#include "common/program/ops/optimizer.hpp"
#include "orchestrator/plan/export_formats.hpp"

namespace parorch {
namespace {

using MegatronArguments = std::vector<std::string>;

void require_megatron_layout(const ExportJob& job) {
  const Config& config = job.config;
  job.refuse_keys({"pipeline_schedule", "lora_rank", "tokens"});
  job.require(config.offload != Offload::zenflow, "ZenFlow", "plan with --offload optimizer");
  job.require(job.config.zero_stage() <= 1 || (config.pp == 1 && config.offload == Offload::none),
              "pp or offload beside ZeRO above stage 1", "plan with --strategy zero1");
  job.require(config.offload == Offload::none || config.shards() || config.dp_cp() == 1,
              "offload without the distributed optimizer", "plan with --strategy zero1");
  job.require(!job.model.has_experts() || config.tp == 1 || config.sequence_parallel,
              "tp of experts without sequence parallelism", "plan with --sequence-parallel");
  job.require(
      config.virtual_stages == 1 || config.microbatches() % config.pp == 0,
      fmt::format("interleaving {} microbatches over {} stages", config.microbatches(), config.pp),
      "make them a multiple of pp, or plan with --virtual-stages 1");
  job.require(config.cp == 1 || config.seq % (2 * config.cp) == 0,
              "a seq that is not a multiple of 2 × cp", "change --seq");
}

void add_pipeline(const ExportJob& job, MegatronArguments& arguments) {
  const std::vector<int> layers = job.chunk_layers();
  if (job.model.layers % std::ssize(layers) != 0) {
    // E is the embedding, t a transformer layer, and L the loss.
    std::vector<std::string> chunks;
    for (const int count : layers) chunks.push_back(count > 0 ? fmt::format("t*{}", count) : "");
    arguments.push_back(fmt::format("--pipeline-model-parallel-layout E{}L", joined(chunks, "|")));
  } else if (job.config.virtual_stages > 1) {
    arguments.push_back(fmt::format("--num-layers-per-virtual-pipeline-stage {}", layers.front()));
  }
}

void add_data_parallelism(const ExportJob& job, MegatronArguments& arguments) {
  const Config& config = job.config;
  const bool distributed = config.shards() || config.offload != Offload::none;
  if (distributed) arguments.emplace_back("--use-distributed-optimizer");
  if (job.config.zero_stage() > 1) {
    arguments.insert(arguments.end(), {"--use-megatron-fsdp", "--ckpt-format fsdp_dtensor"});
    arguments.push_back(fmt::format("--data-parallel-sharding-strategy optim_grads{}",
                                    job.config.zero_stage() == 3 ? "_params" : ""));
  }
  if (job.shard_groups() > 1)
    arguments.push_back(
        fmt::format("--num-distributed-optimizer-instances {}", job.shard_groups()));
  if (config.overlap && config.dp_cp() > 1) {
    arguments.emplace_back("--overlap-grad-reduce");
    if (distributed) arguments.emplace_back("--overlap-param-gather");
  }
  if (config.offload == Offload::optimizer)
    arguments.insert(arguments.end(),
                     {"--optimizer-cpu-offload", "--use-precision-aware-optimizer"});
}

void add_expert_parallelism(const ExportJob& job, MegatronArguments& arguments) {
  const Config& config = job.config;
  const int expert_tp = stack_of(config).ep_takes_tp && config.ep > 1 ? 1 : config.tp;
  arguments.insert(arguments.end(), {fmt::format("--expert-model-parallel-size {}", config.ep),
                                     fmt::format("--expert-tensor-parallel-size {}", expert_tp),
                                     "--moe-token-dispatcher-type alltoall",
                                     fmt::format("--moe-router-load-balancing-type {}",
                                                 config.router_loss > 0 ? "aux_loss" : "none")});
  if (config.router_loss > 0)
    arguments.push_back(fmt::format("--moe-aux-loss-coeff {}", config.router_loss));
  if (config.capacity_factor > 0)
    arguments.push_back(fmt::format("--moe-expert-capacity-factor {}", config.capacity_factor));
}

void add_recompute(const Config& config, MegatronArguments& arguments) {
  switch (config.recompute) {
    case Recompute::none:
      break;
    case Recompute::selective:
      arguments.emplace_back("--recompute-granularity selective");
      break;
    case Recompute::full:
      // Megatron counts the layers of each virtual stage.
      arguments.insert(
          arguments.end(),
          {"--recompute-granularity full",
           fmt::format("--recompute-method {}", config.recompute_layers ? "block" : "uniform"),
           fmt::format("--recompute-num-layers {}",
                       ceil_div(config.recompute_layers.value_or(1), config.virtual_stages))});
      break;
  }
}

/// `kernels` choose the implementation of the layers.
Export megatron_export(const ExportJob& job, const MegatronArguments& kernels) {
  const Config& config = job.config;
  MegatronArguments arguments = megatron_model_arguments(job);
  require_megatron_layout(job);
  arguments.insert(arguments.end(), kernels.begin(), kernels.end());
  arguments.insert(arguments.end(), {fmt::format("--tensor-model-parallel-size {}", config.tp),
                                     fmt::format("--pipeline-model-parallel-size {}", config.pp),
                                     fmt::format("--context-parallel-size {}", config.cp)});
  if (config.sequence_parallel) arguments.emplace_back("--sequence-parallel");
  add_pipeline(job, arguments);
  if (job.model.has_experts()) add_expert_parallelism(job, arguments);
  add_data_parallelism(job, arguments);
  add_recompute(config, arguments);
  if (config.dtype == DType::bf16) arguments.emplace_back("--bf16");
  if (config.fp8) arguments.emplace_back("--fp8-format hybrid");
  if (config.grad_dtype == DType::bf16) arguments.emplace_back("--grad-reduce-in-bf16");
  arguments.insert(
      arguments.end(),
      {fmt::format("--seq-length {}", config.seq),
       fmt::format("--micro-batch-size {}", config.micro_batch),
       fmt::format("--global-batch-size {}", config.global_batch),
       fmt::format("--train-iters {}", job.steps()), fmt::format("--lr {}", config.lr),
       "--lr-decay-style constant", fmt::format("--weight-decay {}", config.weight_decay),
       fmt::format("--adam-beta1 {}", op::AdamW::kBeta1),
       fmt::format("--adam-beta2 {}", op::AdamW::kBeta2),
       fmt::format("--clip-grad {}", config.clip),
       fmt::format("--seed {}", config.seed + 1),  // Megatron refuses 0.
       "--log-interval 1", "--eval-interval 1000", "--eval-iters 0",
       "--tokenizer-type NullTokenizer", "--mock-data"});
  Launch launch{
      .setup = {R"(read -r -d '' -a arguments <"$files/megatron_args.txt" || true)"},
      .command = torchrun_command(
          job, {R"("${MEGATRON_LM:?must name a checkout of Megatron-LM}/pretrain_gpt.py")",
                R"("${arguments[@]}")"})};
  // Tensor parallelism's overlap needs one queue of kernels, and FSDP's needs several.
  if (job.config.zero_stage() <= 1)
    launch.setup.emplace_back("export CUDA_DEVICE_MAX_CONNECTIONS=1");
  return {{{"megatron_args.txt", joined(arguments, "\n") + "\n"}},
          {"Set MEGATRON_LM to a checkout of Megatron-LM. It trains on random tokens until "
           "--data-path replaces --mock-data."},
          launch};
}

}  // namespace

Export export_megatron(const ExportJob& job) {
  MegatronArguments kernels = {"--transformer-impl transformer_engine",
                               "--no-create-attention-mask-in-dataloader",
                               "--cross-entropy-loss-fusion"};
  if (job.model.has_experts()) kernels.emplace_back("--moe-grouped-gemm");
  return megatron_export(job, kernels);
}

Export export_megatron_unfused(const ExportJob& job) {
  const Config& config = job.config;
  job.refuse_keys({"cp", "offload"});
  job.require(!config.fp8, "dtype fp8", "plan with --stack megatron");
  job.require(!config.sequence_parallel || job.model.final_norm.kind == NormKind::layer_norm,
              "sequence parallelism with RMSNorm", "plan with --sequence-parallel=false");
  return megatron_export(
      job, {"--transformer-impl local", "--no-persist-layer-norm", "--no-rope-fusion"});
}

}  // namespace parorch
