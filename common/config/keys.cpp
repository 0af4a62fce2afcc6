#include "common/config/keys.hpp"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <numeric>

#include "common/base/divisors.hpp"
#include "common/base/error.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/config/codecs.hpp"
#include "common/config/stack.hpp"
#include "common/model/lora.hpp"

namespace parorch {
namespace {

using namespace codec;

/// What `adapter` holds, once it has been read.
const LoraSpec* stored_lora(const Basis& basis) {
  const std::optional<LoraSpec>& lora = basis.model.lora;
  return lora && !lora->weight_file.empty() ? &*lora : nullptr;
}

void default_lora_rank(Config& config, const Basis& basis) {
  const LoraSpec* stored = stored_lora(basis);
  config.lora_rank = stored != nullptr ? stored->rank : 0;
}

void default_lora_alpha(Config& config, const Basis& basis) {
  const LoraSpec* stored = stored_lora(basis);
  config.lora_alpha = stored != nullptr ? stored->alpha : 2.0 * config.lora_rank;
}

void default_lora_targets(Config& config, const Basis& basis) {
  config.lora_targets.clear();
  if (const LoraSpec* stored = stored_lora(basis))
    config.lora_targets = lora_targets(basis.model, *stored);
}

/// What a replica takes each step; 0 where the layout is impossible.
int share(const Config& config) { return config.dp() > 0 ? config.replica_batch() : 0; }

void default_ranks(Config& config, const Basis& basis) {
  const int devices = config.backend == BackendKind::cuda ? std::max(basis.site.gpus, 1) : 1;
  const std::int64_t fewest = fewest_ranks(config);
  if (fewest > kMostCount) throw InputError("tp × cp × pp × ep must be at most 1,000,000,000");
  const int copies =
      config.tp * config.cp * config.pp > 1 ? 1 : std::max<int>(1, devices * config.nodes / fewest);
  config.ranks = static_cast<int>(fewest) * copies;
}

void default_global_batch(Config& config, const Basis& /*basis*/) {
  const std::int64_t samples = std::int64_t{config.batch} * config.ranks;
  if (samples > kMostCount) throw InputError("batch × ranks must be at most 1,000,000,000");
  config.global_batch = static_cast<int>(samples);
}

void default_micro_batch(Config& config, const Basis& /*basis*/) {
  const int samples = share(config);
  config.micro_batch = samples == 0 ? config.batch : 1;
  for (const int divisor : divisors(samples)) {
    if (divisor <= config.batch) config.micro_batch = divisor;
  }
}

std::vector<Key> declare_keys() {  // NOLINT(readability-function-size): it is a table.
  using C = Config;
  const std::vector<std::string> types = {"fp32", "bf16"};
  // Stored ids leave out a key that is at its default, so a default that changes work stays put.
  return {
      {.name = "model",
       .codec = member(&C::model, "NAME|PATH", read_text),
       .help = "A preset, or a Hugging Face id, folder or config.json",
       .alias = "model_size"},
      {.name = "adapter",
       .codec = optional(&C::adapter, "DIR", read_text),
       .help = "A PEFT LoRA folder to start from; it sets the rank, alpha and targets"},
      {"lora_rank", integer(&C::lora_rank, 0, 1 << 16),
       "Train only low-rank adapters, of this rank; 0 to train every weight", default_lora_rank,
       "0"},
      {"lora_alpha",
       optional(&C::lora_alpha, "X", [](const Json& value) { return read_number(value, 1e-6); }),
       "LoRA scales its update by lora_alpha / lora_rank", default_lora_alpha, "2 × lora_rank"},
      {"lora_targets", optional(&C::lora_targets, "LIST", read_targets),
       "The modules that LoRA adapts, by PEFT's names, such as q_proj,v_proj", default_lora_targets,
       "every linear layer of a block"},
      {.name = "command",
       .codec = optional(&C::command, "LIST", read_words),
       .help = "Your script in place of the built-in engine, with placeholders such as {tp}"},
      {"params", assignments(&C::params), "Further placeholders for the command"},
      {"launcher", choice(&C::launcher, {"parorch", "own"}),
       "own: start the command once on each node, as for torchrun, accelerate or deepspeed"},
      {"measure", boolean(&C::measure),
       "Time an unchanged PyTorch command by its optimizer steps, and end it after warmup + steps"},
      {.name = "step_pattern",
       .codec = optional(&C::step_pattern, "REGEX", read_text),
       .help = "Likewise for any command: it matches one line of output at each step, and may "
               "have the groups ms or s, loss, and memory_gb or memory_gib"},
      {"stack", member(&C::stack, "NAME|FILE", read_text),
       "The framework that you train with, for predictions: " + joined(built_in_stack_names()) +
           ", or a file with a profile"},
      {"env", assignments(&C::env), "Extra environment of the ranks"},
      {"backend", choice(&C::backend, {"cpu", "cuda"}), "Where the step runs",
       [](C& c, const Basis& b) {
         c.backend = b.site.gpus > 0 ? BackendKind::cuda : BackendKind::cpu;
       },
       "auto: cuda where there is a GPU", InId::always},
      {"dtype", dtype(),
       "The type of weights and activations; fp8 is bf16 with the blocks' matmuls in 8 bits",
       [](C& c, const Basis&) {
         c.dtype = c.backend == BackendKind::cuda ? DType::bf16 : DType::fp32;
       },
       "bf16 on CUDA, fp32 on the CPU", InId::always},
      {.name = "tp",
       .codec = integer(&C::tp, 1, kMostRanks),
       .help = "Tensor-parallel degree",
       .alias = "tp_size"},
      {.name = "pp",
       .codec = integer(&C::pp, 1, kMostRanks),
       .help = "Pipeline-parallel degree",
       .alias = "pp_size"},
      {"cp", integer(&C::cp, 1, kMostRanks),
       "Context-parallel degree: each sequence is split over so many ranks"},
      {"ep", integer(&C::ep, 1, kMostRanks),
       "Expert-parallel degree, taken from the data- and context-parallel ranks"},
      {"routing", choice(&C::routing, {"learned", "balanced"}),
       "balanced gives every expert the same number of tokens",
       [](C& c, const Basis& b) {
         const bool untrained = b.model.has_experts() && b.model.weight_files.empty();
         c.routing = untrained ? Routing::balanced : Routing::learned;
       },
       "learned where the model has weights, else balanced"},
      {"capacity_factor", number(&C::capacity_factor),
       "An expert takes at most this many times its even share of tokens; 0 for no limit"},
      {"router_loss", number(&C::router_loss), "Weight of the experts' load-balancing loss"},
      {"strategy", choice(&C::strategy, {"zero0", "zero1", "zero2", "zero3", "megatron"}),
       "What is sharded over data-parallel ranks; ddp is zero0, and fsdp is zero3",
       [](C& c, const Basis&) {
         c.strategy = c.tp * c.pp > 1 ? Strategy::megatron : Strategy::zero0;
       },
       "megatron if tp × pp > 1, else zero0"},
      {.name = "shard_ranks",
       .codec = count_or_all(&C::shard_ranks, 1, kMostRanks),
       .help = "Hybrid sharding (HSDP): ZeRO shards over so many ranks, and replicates across such "
               "groups",
       .default_help = "all"},
      {"nodes", integer(&C::nodes, 1, kMostRanks), "Nodes of the Slurm allocation to spread over"},
      {"ranks", integer(&C::ranks, 1, kMostRanks),
       "Processes in all, one for each GPU: the world size", default_ranks,
       "tp × cp × pp if above 1, else every visible GPU; at least enough for ep and shard_ranks",
       InId::always, "nproc_per_node"},
      {.name = "batch",
       .codec = integer(&C::batch, 1, kMostCount),
       .help = "Samples per rank per step",
       .alias = "batch_size"},
      {"global_batch", integer(&C::global_batch, 1, kMostCount), "Samples per step; sets batch",
       default_global_batch, "batch × ranks"},
      {"micro_batch", integer(&C::micro_batch, 1, kMostCount),
       "Samples per forward pass; gradients accumulate over the rest", default_micro_batch,
       "batch, or the largest smaller divisor of a replica's share"},
      {.name = "seq",
       .codec = integer(&C::seq, 1, kMostLength),
       .help = "Tokens per sample; here and in the batch keys, 4k is 4096",
       .set_default = [](C& c, const Basis& b) { c.seq = std::min(C().seq, b.model.positions); },
       .default_help = "512, or the model's limit if lower",
       .alias = "seq_len"},
      {"recompute", choice(&C::recompute, {"none", "full", "selective"}),
       "Activation checkpointing: run each block's forward again in backward, or only its norms "
       "and activation functions"},
      {.name = "recompute_layers",
       .codec = count_or_all(&C::recompute_layers, 0, kMostCount),
       .help = "With recompute full, only so many layers of each stage",
       .default_help = "all"},
      {"sequence_parallel", boolean(&C::sequence_parallel), "Megatron's sequence parallelism"},
      {"virtual_stages", integer(&C::virtual_stages, 1, kMostRanks),
       "Model chunks per pipeline rank, for interleaved 1F1B"},
      {"pipeline_schedule", choice(&C::pipeline_schedule, {"1f1b", "zero-bubble"}),
       "zero-bubble fills the pipeline's bubble with weight gradients"},
      {"grad_dtype", choice(&C::grad_dtype, types), "The type in which gradients are summed",
       [](C& c, const Basis&) {
         const DType own = share(c) / c.micro_batch > 8 ? DType::fp32 : c.dtype;
         const bool follows_stack = c.stack_profile && c.dtype == DType::bf16;
         c.grad_dtype = follows_stack ? c.stack_profile->grad_dtype.value_or(own) : own;
       },
       "dtype, but fp32 beyond 8 microbatches; or the stack's"},
      {"offload", choice(&C::offload, {"none", "optimizer", "zenflow"}),
       "Keep the optimizer's state on the host; zenflow also updates most of it less often"},
      {"pin_memory", boolean(&C::pin_memory), "Offload through pinned host memory"},
      {"topk_ratio", fraction(&C::topk_ratio),
       "ZenFlow: the share of each matrix's columns that is updated at every step"},
      {"update_interval", integer(&C::update_interval, 1, kMostLength),
       "ZenFlow: steps between the host's updates"},
      {"select_interval", integer(&C::select_interval, 0, kMostCount),
       "ZenFlow: steps between selections of columns; 0 to select once"},
      {"full_warm_up_rounds", integer(&C::full_warm_up_rounds, 0, kMostCount),
       "ZenFlow: first steps that update every weight"},
      {"overlap_step", boolean(&C::overlap_step),
       "ZenFlow: the host updates during the next window, one window late"},
      {"graph", boolean(&C::graph), "Replay the step as a CUDA graph"},
      {"overlap", boolean(&C::overlap), "Overlap communication with computation"},
      {"bucket_mb", number(&C::bucket_mb, 1e-6), "Size of a gradient bucket"},
      {"share_gpus", boolean(&C::share_gpus), "Let ranks share a GPU when there are too few",
       [](C& c, const Basis& b) { c.share_gpus = !b.site.in_allocation; },
       "true, but false inside a Slurm allocation", InId::never},
      {"copies", integer(&C::copies, 1, 1024), "Identical runs at once on the same devices"},
      {"threads", integer(&C::threads, 1, 4096), "CPU threads per rank",
       [](C& c, const Basis& b) {
         c.threads = std::max<int>(1, b.site.cores / c.copies / ceil_div(c.ranks, c.nodes));
       },
       "the usable cores, shared out among the ranks", InId::if_given},
      {.name = "bind_cores",
       .codec = optional(&C::bind_cores, "LIST", read_cpus),
       .help = "A node's CPUs for the ranks, such as 0-53,54-107, split evenly in that order",
       .default_help = "all that may be used"},
      {"reserve_cores", integer(&C::reserve_cores, 0, 4096),
       "Physical cores of each node that are left to the system"},
      {"bind", choice(&C::bind, {"none", "auto"}),
       "Give each rank cores of its own, and memory, near its GPU",
       [](C& c, const Basis&) {
         c.bind = c.bind_cores.empty() && c.reserve_cores == 0 ? Bind::none : Bind::automatic;
       },
       "none, but auto with bind_cores or reserve_cores"},
      {"warmup", integer(&C::warmup, 0, kMostCount), "Untimed steps"},
      {"steps", integer(&C::steps, 1, kMostCount), "Timed steps"},
      {"duration", seconds(&C::duration_s), "Time steps for this long, in place of steps"},
      {"repeat", integer(&C::repeat, 1, 10'000), "Runs of each config"},
      {"lr", number(&C::lr), "AdamW's learning rate"},
      {"weight_decay", number(&C::weight_decay), "AdamW's decay, on matrices only"},
      {"clip", number(&C::clip), "Largest global gradient norm; 0 for no clipping"},
      {"seed", integer(&C::seed, 0, std::numeric_limits<std::uint64_t>::max()),
       "The seed of random weights and tokens"},
      {.name = "tokens",
       .codec = optional(&C::tokens, "FILE", read_text),
       .help = "A .npy array of integers, Megatron's or llm.c's .bin, or raw little-endian ids",
       .default_help = "random ids"},
      {"token_type", token_type(), "The type of raw tokens; the other formats say their own"},
      {.name = "timeout",
       .codec = seconds(&C::timeout_s),
       .help = "Longest time of one run; 0 for no limit",
       .set_default = [](C& c, const Basis&) { c.timeout_s = C().timeout_s + c.duration_s; },
       .default_help = "600, plus duration",
       .in_id = InId::never},
      {"stall_timeout", seconds(&C::stall_timeout_s),
       "Longest time without progress; 0 for no limit",
       [](C& c, const Basis&) { c.stall_timeout_s = c.command.empty() ? C().stall_timeout_s : 0; },
       "120, but 0 for a command", InId::never},
      {.name = "memory_limit",
       .codec = optional(&C::memory_limit_bytes, "SIZE", read_bytes),
       .help = "Treat each device as having this much, such as 45GB",
       .default_help = "the device's"},
      {"fault", fault(), "Inject a fault in that step: oom, segv, kill, hang, comm or nan"},
  };
}

}  // namespace

std::int64_t fewest_ranks(const Config& config) {
  const bool may_shard = config.shards() || !config.command.empty();
  const std::int64_t holders = std::lcm(std::lcm<std::int64_t>(config.cp, config.ep),
                                        may_shard ? config.shard_ranks.value_or(1) : 1);
  return std::min<std::int64_t>(holders, kMostCount + 1) * config.tp * config.pp;
}

const std::vector<Key>& config_keys() {
  static const std::vector<Key> keys = declare_keys();
  return keys;
}

}  // namespace parorch
