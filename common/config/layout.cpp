// The rules that the step builder relies on, each with the nearest choice that keeps it.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "common/base/divisors.hpp"
#include "common/base/fp8.hpp"
#include "common/config/commands_model.hpp"
#include "common/config/resolve.hpp"
#include "common/config/stack.hpp"

namespace parorch {
namespace {

using Problem = std::optional<std::string>;

/// Otherwise the limits of the built-in engine do not hold.
bool runs_in_own_engine(const Config& config) {
  return config.command.empty() && !config.stack_profile;
}

/// The smaller of two that are equally near.
int nearest_divisor(int whole, int wanted, const std::function<bool(int)>& valid = nullptr) {
  std::optional<int> best;
  for (const int divisor : divisors(whole)) {
    const bool nearer = !best || std::abs(divisor - wanted) < std::abs(*best - wanted);
    if (nearer && (!valid || valid(divisor))) best = divisor;
  }
  return best.value_or(1);
}

std::int64_t nearest_multiple(std::int64_t unit, std::int64_t wanted) {
  return std::max(unit, (wanted + unit / 2) / unit * unit);
}

/// What keeps so many tensor-parallel ranks from sharing a layer, as the end of "tp 3 …".
Problem tensor_problem(int tp, const LayerSpec& layer) {
  const AttentionSpec& attention = layer.attention;
  if (attention.heads % tp != 0)
    return fmt::format("does not divide the {} heads", attention.heads);
  if (attention.kv_heads % tp != 0 && tp % attention.kv_heads != 0)
    return fmt::format("does not divide, and is not a multiple of, the {} key-value heads",
                       attention.kv_heads);
  if (attention.key_width() % tp != 0)
    return fmt::format("does not divide the {} key columns", attention.key_width());
  if (layer.feed_forward.width % tp != 0)
    return fmt::format("does not divide the {} MLP columns", layer.feed_forward.width);
  if (layer.experts && layer.experts->width % tp != 0)
    return fmt::format("does not divide the {} columns of an expert", layer.experts->width);
  return std::nullopt;
}

Problem tensor_problem(int tp, const ModelSpec& model) {
  for (const LayerSpec& layer : model.layer_pattern) {
    if (Problem problem = tensor_problem(tp, layer)) return problem;
  }
  return std::nullopt;
}

Problem model_problem(const Config& config, const ModelSpec& model) {
  if (const Problem problem = tensor_problem(config.tp, model)) {
    const int nearest = nearest_divisor(model.layer(0).attention.heads, config.tp,
                                        [&](int tp) { return !tensor_problem(tp, model); });
    return fmt::format("tp {} {} of {}; the nearest valid choice is tp {}", config.tp, *problem,
                       model.name, nearest);
  }
  if (config.pp > model.layers) {
    return fmt::format(
        "pp {0} is more than the {1} layers of {2}; the nearest valid choice is pp {1}", config.pp,
        model.layers, model.name);
  }
  if (config.virtual_stages > 1 && config.pp == 1) {
    return fmt::format(
        "virtual_stages {} interleaves a pipeline, and pp is 1; use pp 2 or more, or "
        "virtual_stages 1",
        config.virtual_stages);
  }
  if (config.pp * config.virtual_stages > model.layers) {
    return fmt::format(
        "pp {} × virtual_stages {} is more than the {} layers of {}; the nearest valid "
        "choice is virtual_stages {}",
        config.pp, config.virtual_stages, model.layers, model.name, model.layers / config.pp);
  }
  if (config.seq > model.positions) {
    return fmt::format(
        "seq {0} is more than the {1} positions of {2}; the nearest valid choice is seq {1}",
        config.seq, model.positions, model.name);
  }
  return std::nullopt;
}

Problem rank_problem(const Config& config) {
  const std::int64_t replica = std::int64_t{config.tp} * config.cp * config.pp;
  const bool has_cp = config.cp > 1;
  if (config.ranks % replica != 0) {
    return fmt::format(
        "ranks {} is not a multiple of tp {}{} × pp {}; the nearest valid choice is ranks {}",
        config.ranks, config.tp, has_cp ? fmt::format(" × cp {}", config.cp) : "", config.pp,
        nearest_multiple(replica, config.ranks));
  }
  const int holders = config.dp_cp();
  const char* kind = has_cp ? "data- and context-parallel" : "data-parallel";
  const bool takes_tp = config.stack_profile && config.stack_profile->ep_takes_tp;
  if (takes_tp && holders * config.tp % config.ep != 0) {
    return fmt::format(
        "ep {} is taken from the {} ranks of a stage and does not divide them; the nearest valid "
        "choice is ep {}",
        config.ep, holders * config.tp, nearest_divisor(holders * config.tp, config.ep));
  }
  if (!takes_tp && holders % config.ep != 0) {
    return fmt::format(
        "ep {} is taken from the {} {} ranks and does not divide them; the nearest valid choice "
        "is ranks {}",
        config.ep, holders, kind, nearest_multiple(fewest_ranks(config), config.ranks));
  }
  if (!config.shard_ranks || (!config.shards() && config.command.empty())) return std::nullopt;
  const int shard_ranks = *config.shard_ranks;
  // An outside program may shard its experts over other ranks.
  const int unit = config.command.empty() ? config.ep : 1;
  if (holders % shard_ranks == 0 && shard_ranks % unit == 0) return std::nullopt;
  const auto holds_experts = [&](int size) { return size % unit == 0; };
  return fmt::format(
      "shard_ranks {} {}; the nearest valid choice is shard_ranks {}", shard_ranks,
      holders % shard_ranks != 0
          ? fmt::format("does not divide the {} {} ranks", holders, kind)
          : fmt::format("is not a multiple of ep {}, and a ZeRO group must hold every "
                        "expert",
                        config.ep),
      nearest_divisor(holders, shard_ranks, holds_experts));
}

/// How a sample's tokens are split among context- and tensor-parallel ranks.
Problem sequence_problem(const Config& config) {
  if (config.sequence_parallel && config.tp == 1) {
    return "sequence_parallel splits tokens over tensor-parallel ranks, and tp is 1; use tp 2 or "
           "more, or leave it off";
  }
  const int chunks = config.cp > 1 ? 2 * config.cp : 1;
  const int split = config.sequence_parallel ? config.tp : 1;
  const std::int64_t unit =
      std::lcm<std::int64_t>(chunks, config.cp * (split / std::gcd(split, config.micro_batch)));
  if (config.seq % unit == 0) return std::nullopt;
  // Rounded down, so that it stays within the model's positions.
  const std::int64_t nearest = std::max(unit, config.seq / unit * unit);
  if (config.seq % chunks != 0) {
    return fmt::format(
        "cp {} cuts each sequence into {} equal chunks, and seq {} is not a multiple of that; the "
        "nearest valid choice is seq {}",
        config.cp, chunks, config.seq, nearest);
  }
  return fmt::format(
      "sequence_parallel needs micro_batch {} × seq {}{} to be a multiple of tp {}; the nearest "
      "valid choice is seq {}",
      config.micro_batch, config.seq, config.cp > 1 ? fmt::format(" / cp {}", config.cp) : "",
      config.tp, nearest);
}

Problem group_problem(const Config& config) {
  if (Problem problem = rank_problem(config)) return problem;
  if (config.ranks % config.nodes != 0) {
    return fmt::format(
        "{} ranks do not spread evenly over {} nodes; the nearest valid choice is nodes {}",
        config.ranks, config.nodes, nearest_divisor(config.ranks, config.nodes));
  }
  if (config.global_batch % config.dp() != 0) {
    return fmt::format(
        "global_batch {} does not divide among {} data-parallel replicas; the nearest "
        "valid choice is global_batch {}",
        config.global_batch, config.dp(), nearest_multiple(config.dp(), config.global_batch));
  }
  if (config.replica_batch() % config.micro_batch != 0) {
    return fmt::format(
        "micro_batch {} does not divide the {} samples that a replica takes each step; "
        "the nearest valid choice is micro_batch {}",
        config.micro_batch, config.replica_batch(),
        nearest_divisor(config.replica_batch(), config.micro_batch));
  }
  return sequence_problem(config);
}

Problem expert_problem(const Config& config, const ModelSpec& model) {
  if (config.ep > 1 && !model.has_experts())
    return fmt::format("ep {} needs a mixture-of-experts model, and {} is dense; use ep 1",
                       config.ep, model.name);
  for (const LayerSpec& layer : model.layer_pattern) {
    if (!layer.experts) continue;
    const int experts = layer.experts->count;
    if (experts % config.ep != 0) {
      return fmt::format(
          "ep {} does not divide the {} experts of {}; the nearest valid choice is ep {}",
          config.ep, experts, model.name,
          nearest_divisor(std::gcd(experts, config.shard_group_size()), config.ep));
    }
    if (!runs_in_own_engine(config)) continue;
    if (config.offload == Offload::zenflow && !model.lora)
      return "offload zenflow does not select columns of experts; use offload optimizer";
    // Rows are numbered in 32 bits, and counted in fp32.
    constexpr std::int64_t kMostTokens = 1 << 24;
    if (config.rank_tokens() > kMostTokens / config.ep)
      return fmt::format(
          "micro_batch × seq{} × ep is above {}, the most tokens that experts take at once; lower "
          "micro_batch",
          config.cp > 1 ? " / cp" : "", kMostTokens);
  }
  return std::nullopt;
}

Problem offload_problem(const Config& config) {
  if (config.offload != Offload::zenflow || config.select_interval % config.update_interval == 0)
    return std::nullopt;
  return fmt::format(
      "select_interval {} is not a multiple of update_interval {}; the nearest valid choice is "
      "select_interval {}",
      config.select_interval, config.update_interval,
      nearest_multiple(config.update_interval, config.select_interval));
}

Problem worker_problem(const Config& config) {
  if (!config.command.empty()) {
    if (config.fault) return "fault is made by the built-in engine; leave it out with a command";
    if (config.launcher == Launcher::own &&
        (config.bind != Bind::none || !config.bind_cores.empty() || config.reserve_cores > 0))
      return "binding needs to start each rank; with launcher own, use the launcher's own binding";
    return std::nullopt;
  }
  if (config.fp8 && runs_in_own_engine(config) && config.rank_tokens() % kFp8Multiple != 0) {
    return fmt::format(
        "dtype fp8 needs a multiple of {} tokens in a rank's microbatch, and it has {}; change seq "
        "or micro_batch",
        kFp8Multiple, config.rank_tokens());
  }
  if (config.dtype == DType::bf16 && config.backend == BackendKind::cpu) {
    return "dtype bf16 needs backend cuda; on the CPU use dtype fp32";
  }
  if (config.grad_dtype == DType::bf16 && config.dtype != DType::bf16) {
    return "grad_dtype bf16 needs dtype bf16; use grad_dtype fp32";
  }
  if (config.fault && config.fault->rank >= config.ranks) {
    return fmt::format("fault names rank {}, and the ranks are 0 to {}", config.fault->rank,
                       config.ranks - 1);
  }
  if (config.fault && config.fault->step >= config.warmup + config.steps) {
    return fmt::format("fault names step {}, and the steps, warm-up included, are 0 to {}",
                       config.fault->step, config.warmup + config.steps - 1);
  }
  return std::nullopt;
}

/// A step is laid out whole before it runs, which takes time and memory for every pass.
Problem size_problem(const Config& config, const ModelSpec& model) {
  constexpr std::int64_t kMostLayerPasses = 65'536;
  const std::int64_t layers = ceil_div(model.layers, config.pp);
  if (!runs_in_own_engine(config)) return std::nullopt;
  if (config.microbatches() * layers > kMostLayerPasses) {
    return fmt::format(
        "{} microbatches a step are too many: with {} layers on a rank the most is {}; raise "
        "micro_batch or lower the batch",
        config.microbatches(), layers, kMostLayerPasses / layers);
  }
  // Ring attention has instructions for each sample and each rank of the ring.
  constexpr std::int64_t kMostRingPasses = 262'144;
  const std::int64_t most_samples = kMostRingPasses / (layers * config.cp);
  if (config.cp == 1 || config.replica_batch() <= most_samples) return std::nullopt;
  if (most_samples == 0) {
    return fmt::format(
        "cp {} is too large: with {} layers on a rank the most is {}; raise pp or tp", config.cp,
        layers, kMostRingPasses / layers);
  }
  return fmt::format(
      "{} samples a replica are too many: with cp {} and {} layers on a rank the most is {}; lower "
      "cp, or global_batch to {}",
      config.replica_batch(), config.cp, layers, most_samples, most_samples * config.dp());
}

}  // namespace

Problem layout_problem(const Config& config, const ModelSpec& model) {
  // A command may do more than its stack's profile knows of.
  if (config.stack_profile && config.command.empty()) {
    if (Problem problem = stack_problem(config)) return problem;
  }
  if (Problem problem = model_problem(config, model)) return problem;
  if (Problem problem = group_problem(config)) return problem;
  if (Problem problem = expert_problem(config, model)) return problem;
  if (Problem problem = size_problem(config, model)) return problem;
  if (Problem problem = offload_problem(config)) return problem;
  return worker_problem(config);
}

Problem layout_problem(const Resolved& run) {
  if (run.config.stack_profile && run.config.command.empty()) {
    return fmt::format(
        "stack {} says what a command trains with, and the built-in engine is stack parorch; give "
        "a command, or ask parorch plan for a prediction",
        run.config.stack_profile->name);
  }
  if (run.knows_model() && !goes_by_name(run.config, run.model))
    return layout_problem(run.config, run.model);
  if (Problem problem = group_problem(run.config)) return problem;
  if (Problem problem = offload_problem(run.config)) return problem;
  return worker_problem(run.config);
}

}  // namespace parorch
