#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/plan/stage_load.hpp"
#include "common/train/pipeline.hpp"

namespace parorch {
namespace {

/// What a rank holds at one moment.
struct MemoryUse {
  double weights = 0, gradients = 0, optimizer = 0, activations = 0, buffers = 0;

  [[nodiscard]] double total() const {
    return weights + gradients + optimizer + activations + buffers;
  }
};

double type_bytes(DType type) { return static_cast<double>(size_of(type)); }

/// The microbatches whose activations a stage holds at its fullest.
double microbatches_in_flight(const Config& config, int stage) {
  const int microbatches = config.microbatches();
  const bool defers = config.pipeline_schedule == PipelineSchedule::zero_bubble &&
                      config.recompute != Recompute::full;
  const int chunks = config.virtual_stages;
  const int warm_up = warm_up_passes(chunks, config.pp, microbatches, stage);
  return std::min<double>(microbatches, (warm_up + 1.0 + (defers ? stage : 0)) / chunks);
}

int communicators(const LayoutContext& layout) {
  const Config& config = layout.config;
  const std::array sizes = {config.tp,
                            config.cp,
                            config.pp,
                            config.ep,
                            config.shard_group_size(),
                            config.dp_cp() / config.shard_group_size(),
                            config.ep > 1 ? layout.expert_holders() : 1};
  return static_cast<int>(std::ranges::count_if(sizes, [](int size) { return size > 1; }));
}

/// The state that lasts through the step, of parameters that ZeRO may shard over `holders` ranks.
/// Returns how many of them the rank updates.
double add_state(const Parameters& parameters, int holders, const LayoutContext& layout,
                 MemoryUse& state) {
  const Config& config = layout.config;
  const Stack& stack = layout.stack;
  const auto from_stage = [&](int stage) {
    return layout.config.zero_stage() >= stage ? 1.0 / holders : 1;
  };
  const double trainable = parameters.trainable;
  const double element = type_bytes(config.dtype);
  if (stack.fp32_parameters) {
    state.weights += (4 * trainable + element * (parameters.all - trainable)) * from_stage(2);
    state.gradients += 4 * trainable * from_stage(2);
  } else {
    state.weights += element * parameters.all * from_stage(3);
    const bool leave_at_once =
        config.offload != Offload::none &&
        (stack.is_own() ? config.microbatches() == 1 : layout.config.zero_stage() >= 2);
    if (!leave_at_once)
      state.gradients += type_bytes(config.grad_dtype) * trainable * from_stage(2);
  }
  double optimizer_bytes = config.dtype == DType::fp32 ? 8 : stack.optimizer_bytes;
  if (config.offload != Offload::none)
    optimizer_bytes = config.offload == Offload::zenflow
                          ? type_bytes(config.grad_dtype) + 12 * config.topk_ratio
                          : 0;
  state.optimizer += optimizer_bytes * trainable * from_stage(1);
  return trainable * from_stage(1);
}

/// The whole weights that it holds beside its shards while it computes.
double gathered_bytes(const StageLoad& load, const LayoutContext& layout) {
  const Config& config = layout.config;
  const double element = type_bytes(config.dtype);
  if (layout.stack.fp32_parameters && (layout.config.zero_stage() < 3 || config.pp > 1))
    return element * (load.dense.all + load.experts.all + load.embedding_and_head.all);
  if (layout.config.zero_stage() < 3) return 0;
  // The one in use and the next. FSDP also keeps its root, which has the embedding and the head.
  return element * (std::min(2, load.layers) * load.largest_layer.all +
                    load.embedding_and_head.all * (layout.stack.fp32_parameters ? 1 : 0.5));
}

}  // namespace

StageMemory stage_memory(const StageLoad& load, const LayoutContext& layout) {
  const Config& config = layout.config;
  const Stack& stack = layout.stack;
  MemoryUse state{.buffers = stack.bucket_gb * 1e9};
  // With several microbatches, our engine keeps each weight's plain and transposed casts.
  if (config.fp8 && stack.is_own() && layout.config.zero_stage() < 3 && config.microbatches() > 1)
    state.buffers += 2 * (load.dense.all + load.experts.all);
  Parameters dense = load.dense;
  dense.add(load.embedding_and_head, 1);
  const double updated = add_state(dense, config.shard_group_size(), layout, state) +
                         add_state(load.experts, layout.expert_holders(), layout, state);

  // A gradient is whole until it has been reduced, and FSDP first copies it to the reduction's
  // type.
  const double whole_gradient_bytes =
      layout.config.zero_stage() < 2
          ? 0
          : type_bytes(config.grad_dtype) + (stack.fp32_parameters ? type_bytes(config.dtype) : 0);
  MemoryUse computing = state;
  computing.buffers += gathered_bytes(load, layout);
  // PyTorch reuses a collective's tensor only once the device has passed it, and the host runs
  // ahead by as many layers as the launch queue holds.
  constexpr int kLayersAhead = 32;
  computing.buffers +=
      stack.gathered_copies * std::min(load.layers, kLayersAhead) * layout.work.gathered_bytes();
  MemoryUse at_loss = computing;
  if (stack.frees_gradients && config.microbatches() == 1) at_loss.gradients = 0;
  at_loss.activations = microbatches_in_flight(config, load.index) * load.work.kept_bytes;
  MemoryUse in_last_layer = at_loss;
  at_loss.activations += load.loss_bytes;
  in_last_layer.activations += load.working_bytes;
  in_last_layer.buffers +=
      whole_gradient_bytes * (std::min(2, load.layers) * load.largest_layer.trainable +
                              load.embedding_and_head.trainable / 4);
  MemoryUse in_first_layer = computing;
  in_first_layer.activations =
      in_last_layer.activations - load.work.kept_bytes / config.virtual_stages;
  in_first_layer.buffers = in_last_layer.buffers;
  MemoryUse at_embedding = computing;
  at_embedding.activations = in_first_layer.activations - load.working_bytes;
  at_embedding.buffers +=
      whole_gradient_bytes * (load.embedding_and_head.trainable + load.largest_layer.trainable);
  MemoryUse at_update = state;
  if (config.offload == Offload::none) at_update.buffers += stack.update_bytes * updated;

  MemoryUse peak = std::ranges::max(
      {at_loss, in_last_layer, in_first_layer, at_embedding, at_update}, {}, &MemoryUse::total);
  const double slack_bytes = stack.allocator_slack * peak.total();
  // PyTorch keeps a pool for each stream, so the activations never reuse what the reductions have
  // freed. It too is given back when memory runs out.
  const double pooled_bytes =
      stack.allocator_slack > 0 && layout.config.zero_stage() >= 2
          ? std::max(0.0, at_embedding.buffers - peak.buffers) + state.gradients - peak.gradients
          : 0;
  peak.buffers += slack_bytes + pooled_bytes;
  const auto whole = [](double bytes) -> std::int64_t {
    return std::llround(std::min(bytes, 1e18));
  };
  StageMemory memory{
      .kind_bytes = {whole(peak.weights), whole(peak.gradients), whole(peak.optimizer),
                     whole(peak.activations), whole(peak.buffers)},
      .groups = communicators(layout),
      .cached_bytes = whole(stack.reclaimable_slack * slack_bytes + pooled_bytes)};
  memory.arena_bytes = std::reduce(memory.kind_bytes.begin(), memory.kind_bytes.end());
  // A master weight, two moments, and the gradient and weight on their way.
  if (config.offload != Offload::none)
    memory.host_bytes = whole(updated * (stack.is_own() ? 14 : 18));
  return memory;
}

}  // namespace parorch
