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
    const std::optional<ExpertsSpec>& experts = model.layer(layer).experts;
    if (!experts) continue;
    experts_ = *experts;
    ++expert_layers_;
    inner_ -= experts_.top_k * (2.0 * width_ + 3.0 * experts_.width) / layers_;
  }
}

std::array<RoughModel::Replicated, 2> RoughModel::replicated(const Config& config) const {
  const double splits = 1.0 * config.tp * config.pp;
  const double trainable_experts = experts_train_ ? expert_parameters_ : 0;
  return {{{(parameters_ - expert_parameters_) / splits,
            (trainable_parameters_ - trainable_experts) / splits, config.dp(), config.tp},
           {expert_parameters_ / splits / config.ep, trainable_experts / splits / config.ep,
            config.dp() / config.ep, config.tp * config.ep}}};
}

double RoughModel::expert_rows(const Config& config) const {
  // As a multiple of an even share.
  double room = config.routing == Routing::balanced
                    ? 1
                    : std::min<double>(config.ep, 1.0 * experts_.count / experts_.top_k);
  if (config.capacity_factor > 0) room = std::min(room, config.capacity_factor);
  return room * config.micro_batch * config.seq * experts_.top_k;
}

double RoughModel::expert_activations(const Config& config) const {
  if (expert_layers_ == 0) return 0;
  const double rows = expert_rows(config);
  const double padded = std::max(rows, 1.0 * op::kExpertRowMultiple * experts_.count / config.ep);
  return rows * width_ + padded * (width_ + 3.0 * experts_.width / config.tp);
}

double RoughModel::dispatch_ms(const Config& config, const CostModel& costs, int node) const {
  if (expert_layers_ == 0) return 0;
  const double row_bytes = width_ * bytes_of(config.dtype);
  const double choices = 1.0 * config.micro_batch * config.seq * experts_.top_k;
  double ms = costs.nominal_ms({.bytes = (config.ep > 1 ? 3 : 1) * choices * row_bytes});
  ms += costs.transfer_ms({Exchange::all_to_all, config.ep, expert_rows(config) * row_bytes},
                          std::clamp(node / config.tp, 1, config.ep));
  return (config.recompute == Recompute::full ? 6 : 4) * ms;
}

std::int64_t RoughModel::arena_bytes(const Config& config) const {
  const auto state_bytes = [&](const Replicated& part) {
    return part.parameters * bytes_of(config.dtype) * kept(config, Strategy::zero3, part.holders) +
           part.trainable * (gradient_bytes(config) * kept(config, Strategy::zero2, part.holders) +
                             optimizer_bytes(config) * kept(config, Strategy::zero1, part.holders));
  };
  const auto [dense, experts] = replicated(config);
  double state = state_bytes(dense) + state_bytes(experts);
  const double tokens = 1.0 * config.micro_batch * config.seq;
  // In elements for each microbatch and layer.
  const double residual = tokens * width_ / (config.sequence_parallel ? config.tp : 1);
  const double block = 4 * residual + tokens * inner_ / config.tp +
                       expert_activations(config) * expert_layers_ / layers_;
  const double layers = 1.0 * layers_ / config.pp * std::min(config.microbatches(), config.pp);
  double saved =
      config.recompute == Recompute::full ? (layers - 1) * residual + block : layers * block;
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
  const double tokens = 1.0 * config.micro_batch * config.seq;
  const double layers = 1.0 * layers_ / config.pp;
  const double passes =
      (config.recompute == Recompute::full ? 2.7 : 2) + trainable_parameters_ / parameters_;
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
      dispatch_ms(config, costs, node) * expert_layers_ / config.pp;
  if (config.tp > 1) {
    microbatch_ms += passes * layers *
                     costs.transfer_ms({Exchange::all_reduce, config.tp, residual_bytes},
                                       std::min(config.tp, node));
  }
  const double turns = config.microbatches() + (config.pp - 1.0) / config.virtual_stages;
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
  return (kEachLayer * (layers_ + config.pp) + kMoreWithExperts * expert_layers_) *
         (config.microbatches() + 2);
}

}  // namespace parorch
