#include <algorithm>
#include <cmath>

#include "common/plan/stage_load.hpp"

namespace parorch {
namespace {

/// The data-parallel collectives of some parameters.
struct DataTraffic {
  double gather_ms = 0;  ///< Once through all of them, as is the next.
  double reduce_ms = 0;
  double replicas_ms = 0;  ///< Under hybrid sharding.
  double updated = 0;      ///< The parameters that this rank updates.
};

/// The parameters go in `units` collectives, among `holders` ranks that are `stride` apart.
void add_traffic(const Parameters& parameters, int units, int holders, int stride,
                 const LayoutContext& layout, DataTraffic& traffic) {
  if (parameters.all == 0) return;
  const Config& config = layout.config;
  const int stage = layout.config.zero_stage();
  const auto ms = [&](Exchange exchange, int ranks, int apart, double count, DType type) {
    const double bytes = count * static_cast<double>(size_of(type));
    return units * layout.work.transfer_ms(exchange, ranks, apart, bytes / units);
  };
  const bool gathers_frozen = stage == 3 || layout.stack.fp32_parameters;
  if (stage > 0) {
    traffic.gather_ms += ms(Exchange::all_gather, holders, stride,
                            gathers_frozen ? parameters.all : parameters.trainable, config.dtype);
  }
  const bool all_reduces = stage == 0 || (stage < 3 && layout.stack.zero_all_reduces);
  traffic.reduce_ms += ms(all_reduces ? Exchange::all_reduce : Exchange::reduce_scatter, holders,
                          stride, parameters.trainable, config.grad_dtype);
  const double shard = parameters.trainable / (stage > 0 ? holders : 1);
  traffic.replicas_ms += ms(Exchange::all_reduce, config.dp_cp() / config.shard_group_size(),
                            config.tp * config.shard_group_size(), shard, config.grad_dtype);
  traffic.updated += shard;
}

/// What computation loses to communication that has `window_ms` of it to run beside.
double exposed_ms(double ms, double window_ms, double overlap, const Hardware& hardware) {
  return ms - std::min(overlap * ms, window_ms) * (1 - hardware.contention);
}

/// Launching runs ahead of the device, so the slower of the two sets the pace. Where they are near,
/// each has some kernels in which it is the slower.
double host_delay_ms(double host_ms, double device_ms) {
  constexpr double kSharpness = 6;
  const double longer = std::max(host_ms, device_ms);
  return longer * std::pow(1 + std::pow(std::min(host_ms, device_ms) / longer, kSharpness),
                           1 / kSharpness) -
         device_ms;
}

void add_update(double updated, double window_ms, const LayoutContext& layout, CauseTimes& once) {
  const Config& config = layout.config;
  const Hardware& hardware = layout.hardware;
  // AdamW reads the gradient, and reads and writes a master weight and two moments.
  const double bytes = updated * (24 + static_cast<double>(size_of(config.grad_dtype)));
  if (config.offload == Offload::none) {
    once[Cause::optimizer] =
        layout.stack.update_traffic * layout.costs.nominal_ms({.bytes = bytes});
    return;
  }
  const double copied_bytes =
      updated * static_cast<double>(size_of(config.grad_dtype) + size_of(config.dtype));
  const double host_ms = (bytes + 2 * copied_bytes) / hardware.host_gb_per_s / 1e6;
  const double copies_ms = copied_bytes / hardware.link_gb_per_s / 1e6;
  // Our engine updates each bucket during the backward pass, unless it must wait for the norm.
  const bool overlaps = layout.stack.is_own() && config.clip <= 0;
  once[Cause::offload] =
      overlaps ? std::max(0.0, std::max(host_ms, copies_ms / 2) - window_ms) : host_ms + copies_ms;
  if (config.offload == Offload::zenflow) once[Cause::offload] /= config.update_interval;
}

}  // namespace

StageTime stage_time(const StageLoad& load, const LayoutContext& layout) {
  const Config& config = layout.config;
  const Stack& stack = layout.stack;
  const int stage = layout.config.zero_stage();
  DataTraffic layers;
  add_traffic(load.dense, load.layers, config.shard_group_size(), config.tp, layout, layers);
  add_traffic(load.experts, load.layers, layout.expert_holders(),
              layout.work.expert_tp() * config.ep, layout, layers);
  DataTraffic embedding_and_head;
  add_traffic(load.embedding_and_head, 1, config.shard_group_size(), config.tp, layout,
              embedding_and_head);

  const double forward_ms = load.work.forward.total();
  const double backward_ms = load.work.backward.total();
  // Nothing can hide the first gather or the last reduction, which are the embedding's.
  const auto exposed = [&](double layers_ms, double embedding_and_head_ms, double window_ms) {
    const double edge =
        load.embedding_and_head.all > 0 ? embedding_and_head_ms : layers_ms / load.layers;
    return edge + exposed_ms(layers_ms + embedding_and_head_ms - edge, window_ms,
                             stack.data_overlap, layout.hardware);
  };
  StageTime time{load.work.forward};
  CauseTimes& each = time.microbatch;
  each.add(load.work.backward, 1);
  // A pipeline under FSDP keeps its weights gathered, and its gradients whole, through the step.
  const bool each_time = stage >= 2 && !(stack.fp32_parameters && config.pp > 1);
  const bool gathers_each_time = each_time && (stage == 3 || stack.fp32_parameters);
  (gathers_each_time ? each : time.once)[Cause::data] +=
      exposed(layers.gather_ms, embedding_and_head.gather_ms, forward_ms);
  const double regather_ms = each_time && stage == 3 ? layers.gather_ms : 0;
  (each_time ? each : time.once)[Cause::data] +=
      exposed(layers.reduce_ms + regather_ms, embedding_and_head.reduce_ms, backward_ms);
  time.once[Cause::data] +=
      exposed(layers.replicas_ms, embedding_and_head.replicas_ms, backward_ms);

  double host_ms = load.work.host_ms;
  // A layer's reduction and its gathers, whose hooks recomputing runs once more. Where ZeRO-2
  // all-reduces, it does so by large buckets.
  const int gathers = !gathers_each_time                    ? 0
                      : stage < 3                           ? 1
                      : config.recompute == Recompute::full ? 3
                                                            : 2;
  if (gathers_each_time || (each_time && !stack.zero_all_reduces))
    host_ms += stack.collective_host_ms * load.layers * (1 + gathers);
  if (config.pp > 1) {
    // For each chunk a send and a receive share one exchange, forward and again backward.
    const double messages = 2.0 * config.virtual_stages;
    each[Cause::messages] =
        exposed_ms(messages * layout.work.message_ms(), forward_ms + backward_ms,
                   stack.pipeline_overlap, layout.hardware);
    host_ms += 2 * messages * stack.collective_host_ms;
  }
  each[Cause::host] = host_delay_ms(host_ms, each.total());
  add_update(layers.updated + embedding_and_head.updated, backward_ms, layout, time.once);
  time.once[Cause::host] = stack.step_host_ms;
  return time;
}

}  // namespace parorch
