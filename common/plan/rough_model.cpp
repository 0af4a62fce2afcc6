#include "common/plan/rough_model.hpp"

#include <algorithm>

#include "common/model/inventory.hpp"
#include "common/plan/predict.hpp"

namespace parorch {
namespace {

/// The part of some state that ZeRO, which shards it `from` that stage on, leaves on each holder.
double kept(const Config& config, Strategy from, int holders) {
  const bool sharded = config.strategy >= from && config.strategy != Strategy::megatron;
  return sharded ? 1.0 / holders : 1;
}

double bytes_of(DType type) { return static_cast<double>(size_of(type)); }

double tokens_of(const Config& config) { return static_cast<double>(config.rank_tokens()); }

/// For each parameter, on the device, and likewise the next.
double gradient_bytes(const Config& config) {
  const bool leave_at_once = config.offload != Offload::none && config.microbatches() == 1 &&
                             (config.offload == Offload::optimizer || config.clip <= 0);
  return leave_at_once ? 0 : bytes_of(config.grad_dtype);
}

double optimizer_bytes(const Config& config) {
  if (config.offload == Offload::optimizer) return 0;
  if (config.offload == Offload::zenflow)
    return bytes_of(config.grad_dtype) + 12 * config.topk_ratio;
  return config.dtype == DType::bf16 ? 10 : 8;
}

}  // namespace

RoughModel::RoughModel(const ModelSpec& model)
    : layers_(model.layers),
      width_(model.width),
      parameters_(static_cast<double>(parameter_count(model))),
      expert_parameters_(static_cast<double>(expert_count(model))),
      active_parameters_(static_cast<double>(active_count(model))),
      trainable_parameters_(static_cast<double>(trainable_count(model))),
      experts_train_(!model.lora) {
  const auto inner_of = [&](int layer) { return inner_activations(model, layer); };
  inner_ = static_cast<double>(model.sum_over_layers(inner_of)) / layers_;
  for (int layer = 0; layer < layers_; ++layer) {
    const LayerSpec& spec = model.layer(layer);
    auto kind =
        std::ranges::find(attentions_, spec.attention, &std::pair<AttentionSpec, int>::first);
    if (kind == attentions_.end()) kind = attentions_.emplace(kind, spec.attention, 0);
    ++kind->second;
    activated_ += 1.0 * spec.feed_forward.width / layers_;
    const std::optional<ExpertsSpec>& experts = spec.experts;
    if (!experts) continue;
    experts_ = *experts;
    ++expert_layers_;
    inner_ -= experts_.top_k * (2.0 * width_ + 3.0 * experts_.width) / layers_;
  }
}

std::array<RoughModel::Replicated, 2> RoughModel::replicated(const Config& config) const {
  const double splits = 1.0 * config.tp * config.pp;
  const double trainable_experts = experts_train_ ? expert_parameters_ : 0;
  return {
      {{(parameters_ - expert_parameters_) / splits,
        (trainable_parameters_ - trainable_experts) / splits, config.shard_group_size(), config.tp},
       {expert_parameters_ / splits / config.ep, trainable_experts / splits / config.ep,
        config.shard_group_size() / config.ep, config.tp * config.ep}}};
}

double RoughModel::expert_rows(const Config& config) const {
  // As a multiple of an even share.
  double room = config.routing == Routing::balanced
                    ? 1
                    : std::min<double>(config.ep, 1.0 * experts_.count / experts_.top_k);
  if (config.capacity_factor > 0) room = std::min(room, config.capacity_factor);
  return room * tokens_of(config) * experts_.top_k;
}

double RoughModel::expert_activations(const Config& config) const {
  if (expert_layers_ == 0) return 0;
  const double rows = expert_rows(config);
  const double padded = std::max(rows, 1.0 * op::kExpertRowMultiple * experts_.count / config.ep);
  if (config.recompute != Recompute::selective)
    return rows * width_ + padded * (width_ + 3.0 * experts_.width / config.tp);
  return rows * width_ + padded * ((config.ep > 1 ? width_ : 0) + 2.0 * experts_.width / config.tp);
}

int RoughModel::stage_layers(const Config& config) const {
  return static_cast<int>(ceil_div(layers_, config.pp));
}

double RoughModel::recomputed(const Config& config) const {
  if (config.recompute != Recompute::full) return 0;
  return std::min(1.0, 1.0 * config.recompute_layers.value_or(layers_) * config.pp / layers_);
}

double RoughModel::attention_ms(const Config& config, const Hardware& hardware,
                                const CostModel& costs) const {
  constexpr double kSoftmaxCost = 1.5;
  const double tokens = tokens_of(config);
  const double forwards = 1 + recomputed(config);
  const int on_node = config.tp * config.cp <= node_size(config, hardware) ? 2 : 1;
  double ms = 0;
  for (const auto& [attention, layers] : attentions_) {
    const auto queries = static_cast<double>(attention.query_width()) / config.tp;
    const auto outputs = static_cast<double>(attention.out_width()) / config.tp;
    const double keys = attention.keys_seen(config.seq);
    const double depth = forwards * (queries + outputs) + 3 * queries + 2 * outputs;
    const double own_ms =
        costs.nominal_ms({.flops = kSoftmaxCost * tokens * keys * (2 - keys / config.seq) * depth});
    ms += layers * own_ms;
    if (config.cp == 1) continue;
    // Each step of the ring passes keys and values on, backward their gradients too, and adds its
    // partial result to a sum in fp32.
    const double steps = std::min(config.cp - 1.0, 2 * keys * config.cp / config.seq);
    const double message_bytes = tokens * (queries + outputs) * bytes_of(config.dtype) *
                                 std::max(attention.kv_heads, config.tp) / attention.heads;
    const double ring_ms =
        steps * (forwards + 2) * costs.transfer_ms({Exchange::message, 2, message_bytes}, on_node);
    const double merge_ms = 4.0 * config.micro_batch * costs.nominal_ms({}) +
                            costs.nominal_ms({.bytes = 10 * tokens * outputs});
    ms += layers * (std::max(hardware.contention * ring_ms, ring_ms - own_ms) +
                    (steps + 1) * (forwards + 1) * merge_ms);
  }
  return ms;
}

double RoughModel::dispatch_ms(const Config& config, const CostModel& costs, int node) const {
  if (expert_layers_ == 0) return 0;
  const double row_bytes = width_ * bytes_of(config.dtype);
  const double choices = tokens_of(config) * experts_.top_k;
  double ms = costs.nominal_ms({.bytes = (config.ep > 1 ? 3 : 1) * choices * row_bytes});
  ms += costs.transfer_ms({Exchange::all_to_all, config.ep, expert_rows(config) * row_bytes},
                          std::clamp(node / config.tp, 1, config.ep));
  return (4 + 2 * recomputed(config)) * ms;
}

std::int64_t RoughModel::arena_bytes(const Config& config) const {
  const auto state_bytes = [&](const Replicated& part) {
    return part.parameters * bytes_of(config.dtype) * kept(config, Strategy::zero3, part.holders) +
           part.trainable * (gradient_bytes(config) * kept(config, Strategy::zero2, part.holders) +
                             optimizer_bytes(config) * kept(config, Strategy::zero1, part.holders));
  };
  const auto [dense, experts] = replicated(config);
  double state = state_bytes(dense) + state_bytes(experts);
  const double tokens = tokens_of(config);
  // In elements for each microbatch and layer.
  const double residual = tokens * width_ / (config.sequence_parallel ? config.tp : 1);
  const bool selective = config.recompute == Recompute::selective;
  const double block = (selective ? 2 : 4) * residual +
                       tokens * (inner_ - (selective ? activated_ : 0)) / config.tp +
                       expert_activations(config) * expert_layers_ / layers_;
  const double layers = 1.0 * layers_ / config.pp * std::min(config.microbatches(), config.pp);
  const double whole_layers = std::max(1.0, layers * (1 - recomputed(config)));
  double saved = whole_layers * block + (layers - whole_layers) * residual;
  if (expert_layers_ > 0) {
    // One layer's experts can fill a device, so here it matters that a stage has whole layers, and
    // what comes and goes: a layer that ZeRO has whole, and the rows of the backward pass.
    const double a_layer = 1.0 * config.pp / expert_layers_;
    state += state_bytes(experts) *
             (a_layer * static_cast<double>(ceil_div(expert_layers_, config.pp)) - 1);
    if (kept(config, Strategy::zero3, experts.holders) < 1)
      state += a_layer * experts.parameters * bytes_of(config.dtype);
    if (kept(config, Strategy::zero2, experts.holders) < 1)
      state += a_layer * experts.trainable * bytes_of(config.grad_dtype);
    saved += 2 * expert_rows(config) * width_;
  }
  return std::llround(std::min(1e18, state + saved * bytes_of(config.dtype)));
}

double RoughModel::step_ms(const Config& config, const Hardware& hardware) const {
  const int node = node_size(config, hardware);
  const CostModel costs(hardware, config.dtype, node);
  const auto [dense, experts] = replicated(config);
  const double active = active_parameters_ / config.tp / config.pp;
  const double tokens = tokens_of(config);
  const double layers = 1.0 * layers_ / config.pp;
  const double trained = trainable_parameters_ / parameters_;
  const double passes = 2 + 0.7 * recomputed(config) + trained;
  const double residual_bytes = tokens * width_ * bytes_of(config.dtype);
  const double norm_bytes = 10 * residual_bytes / (config.sequence_parallel ? config.tp : 1);
  // A pass over a layer is about 8 kernels. It reads every expert, and a microbatch adds to every
  // gradient.
  double microbatch_ms =
      passes * layers * (7 * costs.nominal_ms({}) + costs.nominal_ms({.bytes = norm_bytes})) +
      costs.nominal_ms(
          {.flops = 2 * passes * active * tokens,
           .bytes = (dense.trainable + experts.trainable) * bytes_of(config.grad_dtype) +
                    passes * experts.parameters * bytes_of(config.dtype)}) +
      dispatch_ms(config, costs, node) * expert_layers_ / config.pp +
      attention_ms(config, hardware, costs) / config.pp;
  const bool selective = config.recompute == Recompute::selective;
  if (selective) {
    const double activated =
        activated_ + 1.0 * experts_.top_k * experts_.width * expert_layers_ / layers_;
    microbatch_ms +=
        layers * (2 * costs.nominal_ms({}) +
                  costs.nominal_ms({.bytes = 0.4 * norm_bytes + 3 * tokens * activated / config.tp *
                                                                    bytes_of(config.dtype)}));
  }
  if (config.tp > 1) {
    microbatch_ms += passes * layers *
                     costs.transfer_ms({Exchange::all_reduce, config.tp, residual_bytes},
                                       std::min(config.tp, node));
  }
  double bubble = (config.pp - 1.0) / config.virtual_stages;
  if (config.pipeline_schedule == PipelineSchedule::zero_bubble) {
    // A weight gradient that is put off leaves the path through the stages, and fills a gap too.
    const double deferred = (selective ? 0.5 : 1 - recomputed(config)) * trained *
                            std::min(1.0, 1.0 * config.microbatches() / config.pp);
    bubble *= 1 - 2 * deferred * costs.nominal_ms({.flops = 2 * active * tokens}) / microbatch_ms;
  }
  const double turns = config.microbatches() + bubble;
  // Communication that comes with every microbatch can hide behind all of them; the rest, behind
  // about one.
  double each_ms = 0;
  double once_ms = 0;
  double update_bytes = 0;
  for (const Replicated& part : {dense, experts}) {
    if (part.parameters == 0) continue;
    const auto shards = [&](Strategy from) { return kept(config, from, part.holders) < 1; };
    const auto data_ms = [&](double count, DType type) {
      return costs.transfer_ms({Exchange::all_gather, part.holders, count * bytes_of(type)},
                               std::clamp(node / part.stride, 1, part.holders));
    };
    (shards(Strategy::zero2) ? each_ms : once_ms) += data_ms(part.trainable, config.grad_dtype);
    if (shards(Strategy::zero3)) {
      each_ms += 2 * data_ms(part.parameters, config.dtype);
    } else {
      once_ms +=
          data_ms(part.trainable, shards(Strategy::zero1) ? config.dtype : config.grad_dtype);
    }
    if (const int group = config.shard_group_size(); group < config.dp_cp()) {
      const int replicas = config.dp_cp() / group;
      once_ms += costs.transfer_ms({Exchange::all_reduce, replicas,
                                    part.trainable / part.holders * bytes_of(config.grad_dtype)},
                                   std::clamp(node / (config.tp * group), 1, replicas));
    }
    update_bytes += 26 * part.trainable * kept(config, Strategy::zero1, part.holders);
  }
  double update_ms = config.offload == Offload::none ? costs.nominal_ms({.bytes = update_bytes})
                                                     : update_bytes / hardware.host_gb_per_s / 1e6;
  if (config.offload == Offload::zenflow) update_ms /= config.update_interval;
  return turns * std::max(microbatch_ms + hardware.contention * each_ms, each_ms) +
         std::max(hardware.contention * once_ms, once_ms - microbatch_ms) + update_ms;
}

std::int64_t RoughModel::instructions(const Config& config) const {
  // Laying out a layer's parameters costs as much as two microbatches through it.
  constexpr std::int64_t kEachLayer = 36;
  constexpr std::int64_t kMoreWithExperts = 50;
  constexpr std::int64_t kEachRingStep = 16;
  const std::int64_t ring_steps =
      config.cp > 1 ? std::int64_t{config.cp} * layers_ * config.replica_batch() : 0;
  return (kEachLayer * (layers_ + config.pp) + kMoreWithExperts * expert_layers_) *
             (config.microbatches() + 2) +
         kEachRingStep * ring_steps;
}

}  // namespace parorch
