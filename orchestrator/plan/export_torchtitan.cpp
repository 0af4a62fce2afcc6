// torchtitan's config, which is a Python function.
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/base/words.hpp"
#include "common/model/family.hpp"
#include "common/model/inventory.hpp"
#include "common/program/ops/optimizer.hpp"
#include "orchestrator/plan/export_formats.hpp"

namespace parorch {
namespace {

/// torchtitan takes no sizes, only the name of a model that it has.
struct TitanFlavor {
  std::string_view package, name;
  std::int64_t parameters;
  int positions;
};

constexpr std::array<TitanFlavor, 16> kTitanFlavors = {{
    {"llama3", "1B", 1'235'814'400, 131072},
    {"llama3", "3B", 3'212'749'824, 131072},
    {"llama3", "8B", 8'030'261'248, 131072},
    {"llama3", "70B", 70'553'706'496, 131072},
    {"llama3", "405B", 405'853'388'800, 131072},
    {"qwen3", "0.6B", 596'049'920, 40960},
    {"qwen3", "1.7B", 1'720'574'976, 40960},
    {"qwen3", "4B", 4'022'468'096, 40960},
    {"qwen3", "8B", 8'190'735'360, 40960},
    {"qwen3", "14B", 14'768'307'200, 40960},
    {"qwen3", "32B", 32'762'123'264, 40960},
    {"qwen3", "30B-A3B", 30'532'122'624, 40960},
    {"qwen3", "235B-A22B", 235'093'634'560, 40960},
    {"deepseek_v3", "671B", 671'026'404'352, 16384},
    {"gpt_oss", "20b", 20'914'757'184, 131072},
    {"gpt_oss", "120b", 116'829'156'672, 131072},
}};

const TitanFlavor& titan_flavor(const ExportJob& job) {
  const auto* flavor =
      std::ranges::find(kTitanFlavors, parameter_count(job.model), &TitanFlavor::parameters);
  job.require(flavor != kTitanFlavors.end(), job.model.name,
              "torchtitan has only the published sizes of Llama 3, Qwen3, DeepSeek-V3 and gpt-oss, "
              "while the fsdp stack takes any transformers model");
  job.require(job.config.seq <= flavor->positions,
              fmt::format("seq {} for this model", job.config.seq),
              fmt::format("plan with --seq {} or less", flavor->positions));
  return *flavor;
}

/// The ranks over which FSDP shards, which always include the context-parallel ones.
int titan_shard_ranks(const Config& config) {
  return config.shards() ? config.shard_group_size() : 1;
}

void require_titan_layout(const ExportJob& job) {
  const Config& config = job.config;
  const AttentionSpec& attention = job.model.layer(0).attention;
  const int shard = titan_shard_ranks(config);
  job.refuse_keys({"recompute_layers", "capacity_factor", "router_loss"});
  job.require(config.strategy != Strategy::zero1, "zero1, since FSDP also shards gradients",
              "plan with --strategy zero2");
  job.require(config.offload != Offload::zenflow, "ZenFlow", "plan with --offload optimizer");
  job.require(!config.fp8 || job.hardware.device.ends_with("B200"),
              "dtype fp8 before Blackwell, since torchtitan has only MXFP8",
              "plan with --dtype bf16");
  job.require(shard % config.cp == 0 && shard * config.tp % config.ep == 0,
              "cp or ep over ranks that do not shard together",
              "plan with --strategy zero3 --shard-ranks all");
  job.require(!job.model.has_experts() || config.ep >= config.tp, "experts with ep below tp",
              "plan with --tp 1");
  job.require(attention.kv_heads % config.tp == 0,
              fmt::format("tp {} over {} key-value heads", config.tp, attention.kv_heads),
              "lower --tp");
  job.require(config.pp == 1 || !job.model.tied, "pp with tied embeddings", "plan with --pp 1");
  const int rounds = config.microbatches() / config.pp;
  job.require(rounds > 0 && (config.virtual_stages == 1 || config.microbatches() % rounds == 0),
              fmt::format("{} microbatches over {} stages", config.microbatches(), config.pp),
              "make them a multiple of pp");
}

const char* python_bool(bool value) { return value ? "True" : "False"; }

std::string titan_pipeline(const ExportJob& job) {
  const Config& config = job.config;
  if (config.pp == 1) return "";
  const char* plain = config.virtual_stages > 1 ? "Interleaved1F1B" : "1F1B";
  return fmt::format(
      R"(        pipeline_parallel_schedule="{}",
        pipeline_parallel_module_fqns_per_model_part=stage_modules({}),
        num_pp_microbatches={},
)",
      config.pipeline_schedule == PipelineSchedule::zero_bubble ? "InterleavedZeroBubble" : plain,
      Json(job.chunk_layers()).dump(), config.microbatches());
}

constexpr const char* kTitanStageModules = R"(

def stage_modules(layers):
    names = (f"layers.{index}" for index in range(sum(layers)))
    stages = [[next(names) for _ in range(count)] for count in layers]
    stages[0].insert(0, "tok_embeddings")
    stages[-1] += ["norm", "lm_head"]
    return stages
)";

/// Keys and values are gathered, with each sequence dealt out so that the causal mask is balanced.
constexpr const char* kTitanContextParallel = R"(    kernels = {
        attention.FlexInnerAttention: cp_attention.AllGatherKVFlexInnerAttention,
        attention.SlidingWindowFlexInnerAttention: (
            cp_attention.AllGatherKVSlidingWindowFlexInnerAttention
        ),
        attention.MLAAttention: cp_mla.AllGatherKVMLAFlexAttention,
    }
    model = transform.transform_model_config_(
        model, [transform.ContextParallelTransform(inner_attention_map=kernels)]
    )
    parallelism.context_parallel_load_balancer = HeadTailCPLoadBalancer.Config()
)";

constexpr const char* kTitanContextImports =
    R"(from torchtitan.distributed.context_parallel import HeadTailCPLoadBalancer
from torchtitan.models.common import attention
from torchtitan.models.common.attention import cp_attention, cp_mla
)";

constexpr const char* kTitanRecipe =
    R"("""A recipe for torchtitan 0.4, from parorch plan --export."""

from torchtitan.components.data import ConcatThenSplitPackingConfig, GrainDataLoader
from torchtitan.components.data.text_datasets import DATASETS
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.config import DebugConfig, TrainingConfig, transform
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import activation_remat
{imports}from torchtitan.models.{package} import build_model_config
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer
{functions}

def planned():
    parallelism = ParallelismConfig(
        data_parallel_replicate_degree={replicate},
        data_parallel_shard_degree={shard},
        fsdp_reshard_after_forward="{reshard}",
        tensor_parallel_degree={tp},
        enable_sequence_parallel={sequence_parallel},
        context_parallel_degree={cp},
        expert_parallel_degree={ep},
        pipeline_parallel_degree={pp},
{pipeline}    )
    model = build_model_config(
        "{flavor}",
        parallelism=parallelism,
        seq_len={seq},
{model_options}    )
{context_parallel}    adamw = AdamW.Config(pattern=".*", lr={lr}, betas=({beta1}, {beta2}), weight_decay={decay})
    return Trainer.Config(
        model=model,
        parallelism=parallelism,
        activation_remat={remat},
        training=TrainingConfig(
            max_context_length={seq},
            num_tokens_per_microbatch_per_dp_rank={micro_batch} * {seq},
            num_tokens_per_train_step={global_batch} * {seq},
            steps={steps},
            mixed_precision_param="{dtype}",
            mixed_precision_reduce="{grad_dtype}",
            enable_cpu_offload={offload},
            disable_cuda_graphs=True,
        ),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[adamw]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=0, decay_ratio=0.0),
            max_norm={clip},
        ),
        loss=ChunkedLossWrapper.Config(loss_fn=CrossEntropyLoss.Config(global_vocab_size={vocab})),
        hf_assets_path={assets},  # The folder with the tokenizer.
        dataloader=GrainDataLoader.Config(
            dataset=ConcatThenSplitPackingConfig(dataset=DATASETS["c4"])
        ),
        metrics=MetricsProcessor.Config(log_freq=1),
        debug=DebugConfig(seed={seed}{seed_axes}),
        checkpointer=None,
        validator=None,
    )
)";

const char* titan_remat(Recompute recompute) {
  switch (recompute) {
    case Recompute::none:
      break;
    case Recompute::selective:
      return "activation_remat.DefaultActivationRematConfig()";
    case Recompute::full:
      return "activation_remat.FullActivationRematConfig()";
  }
  return "None";
}

std::string titan_recipe(const ExportJob& job, const TitanFlavor& flavor,
                         const std::string& assets) {
  using namespace fmt::literals;
  const Config& config = job.config;
  const auto type = [](DType dtype) { return dtype == DType::bf16 ? "bfloat16" : "float32"; };
  const int shard = titan_shard_ranks(config);
  std::string model_options = config.cp > 1 ? "        attn_backend=\"flex\",\n" : "";
  if (config.fp8)
    model_options +=
        "        converters=[transform.MXFP8LinearConverter.Config(fqns=[\"layers.\"])],\n";
  return fmt::format(
      fmt::runtime(kTitanRecipe), "package"_a = flavor.package, "flavor"_a = flavor.name,
      "imports"_a = config.cp > 1 ? kTitanContextImports : "",
      "functions"_a = config.pp > 1 ? kTitanStageModules : "",
      "context_parallel"_a = config.cp > 1 ? kTitanContextParallel : "",
      "replicate"_a = config.dp_cp() / shard, "shard"_a = shard / config.cp,
      "reshard"_a = config.strategy == Strategy::zero3 ? "default" : "never", "tp"_a = config.tp,
      "sequence_parallel"_a = python_bool(config.sequence_parallel), "cp"_a = config.cp,
      "ep"_a = config.ep, "pp"_a = config.pp, "pipeline"_a = titan_pipeline(job),
      "model_options"_a = model_options, "seq"_a = config.seq, "lr"_a = config.lr,
      "beta1"_a = op::AdamW::kBeta1, "beta2"_a = op::AdamW::kBeta2, "decay"_a = config.weight_decay,
      "remat"_a = titan_remat(config.recompute), "micro_batch"_a = config.micro_batch,
      "global_batch"_a = config.global_batch, "steps"_a = job.steps(),
      "dtype"_a = type(config.dtype), "grad_dtype"_a = type(config.grad_dtype),
      "offload"_a = python_bool(config.offload == Offload::optimizer),
      "clip"_a = config.clip > 0 ? fmt::to_string(config.clip) : R"(float("inf"))",
      "vocab"_a = job.model.vocab, "seed"_a = config.seed,
      "seed_axes"_a =
          config.offload == Offload::none ? "" : R"(, distinct_seed_mesh_axes=["pp", "dp_shard"])",
      "assets"_a = Json(assets).dump(-1, ' ', false, Json::error_handler_t::replace));
}

}  // namespace

Export export_torchtitan(const ExportJob& job) {
  job.refuse_keys({"lora_rank", "tokens"});
  const TitanFlavor& flavor = titan_flavor(job);
  require_titan_layout(job);
  std::error_code ignored;
  const std::string assets = std::filesystem::is_directory(job.config.model, ignored)
                                 ? job.config.model
                                 : "assets/hf/" + job.model.name;
  Export exported{{{"titan_recipe.py", titan_recipe(job, flavor, assets)}},
                  {fmt::format("It trains torchtitan's own {} {} on C4, with the tokenizer in {}.",
                               flavor.package, flavor.name, assets)},
                  {.setup = {R"(export PYTHONPATH=$files${PYTHONPATH:+:$PYTHONPATH})"},
                   .command = torchrun_command(
                       job, {"-m torchtitan.train --module titan_recipe --config planned"})}};
  if (job.config.offload == Offload::optimizer)
    exported.notes.emplace_back("FSDP offloads weights and gradients along with the optimizer.");
  return exported;
}

}  // namespace parorch
