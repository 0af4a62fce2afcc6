#include "common/train/offload.hpp"

#include <utility>

namespace parorch {
namespace {

/// In elements. A run is milliseconds of the host's work, beside which handing it over is nothing.
constexpr std::int64_t kLongestRun = 32 << 20;
constexpr std::int64_t kRunAlignment = 64;

}  // namespace

Offloader::Offloader(Builder& builder, const Config& config)
    : builder_(builder), config_(config), schedule_(staging(DType::fp32, 3)) {}

Tensor Offloader::staging(DType type, std::int64_t count) {
  return builder_.on_host(config_.pin_memory ? MemorySpace::pinned : MemorySpace::host, type,
                          count);
}

// As on the device, a master is its bf16 weight and 16 more bits. So what goes up is the master's
// own upper half, and the host writes no copy.
Offloader::HostPart Offloader::allocate(const Shard& shard, Range elements, Range matrices,
                                        DType grad_type) {
  const std::int64_t count = elements.size();
  const auto state = [&](DType type) { return builder_.on_host(MemorySpace::host, type, count); };
  const HostPart part{elements,
                      shard.weight.slice(elements.begin, count),
                      {.grad = staging(grad_type, count),
                       .schedule = schedule_,
                       .weight = staging(config_.dtype, count),
                       .remainder = config_.dtype == DType::bf16 ? state(DType::int16) : Tensor{},
                       .mean = state(DType::fp32),
                       .square = state(DType::fp32),
                       .decayed = matrices.within(elements),
                       .weight_decay = static_cast<float>(config_.weight_decay),
                       .clip = static_cast<float>(config_.clip)}};
  if (count > 0) builder_.program().publish.push_back({op::Copy{part.whole.weight, part.working}});
  return part;
}

op::HostAdamW Offloader::HostPart::update_of(Range some) const {
  const Range own = some.within(elements);
  op::HostAdamW update = whole;
  for (Tensor* tensor :
       {&update.grad, &update.weight, &update.remainder, &update.mean, &update.square}) {
    *tensor = tensor->slice(own.begin, own.size());
  }
  update.decayed = update.decayed.within(own);
  return update;
}

void Offloader::HostPart::hold(ParameterSlice& slice, Range some) const {
  const op::HostAdamW state = update_of(some);
  slice.working = std::exchange(slice.weight, state.weight);
  slice.remainder = state.remainder;
  slice.grad = state.grad;
  slice.mean = state.mean;
  slice.square = state.square;
}

void Offloader::download_schedule() {
  if (std::exchange(schedule_sent_, true)) return;
  builder_.emit(op::Copy{builder_.program().schedule, schedule_}, Stream::download);
}

Range PlainOffload::add(const Bucket& /*bucket*/, const Shard& shard, Range matrices) {
  const Range all{0, shard.window.size()};
  State state{allocate(shard, all, matrices, shard.grad.type), shard.grad};
  const std::int64_t length =
      round_up(ceil_div(all.end, ceil_div(all.end, kLongestRun)), kRunAlignment);
  for (std::int64_t begin = 0; begin < all.end; begin += length)
    state.runs.push_back({begin, std::min(all.end, begin + length)});
  states_.push_back(std::move(state));
  return all;
}

void PlainOffload::adopt(ParameterSlice& slice, Range elements) {
  states_.back().host.hold(slice, elements);
}

void PlainOffload::gradient_final(int bucket) {
  const State& state = states_[bucket];
  download_schedule();
  for (const Range run : state.runs) {
    builder().emit(
        op::Copy{state.grad.slice(run.begin, run.size()), state.host.update_of(run).grad},
        Stream::download);
  }
  // This lets go of the previous bucket's gradient. It waits for a copy, never for the host.
  builder().join(std::exchange(trailing_, builder().latest(Stream::download)));
}

void PlainOffload::update(int bucket, const Tensor& total_squares) {
  if (total_squares && !total_squares_) {
    total_squares_ = staging(DType::fp32, 1);
    builder().emit(op::Copy{total_squares, total_squares_}, Stream::download);
  }
  const State& state = states_[bucket];
  for (const Range run : state.runs) {
    op::HostAdamW update = state.host.update_of(run);
    update.total_squares = total_squares_;
    builder().emit(update, Stream::host);
    uploads_.push_back({update.weight, state.host.working.slice(run.begin, run.size())});
    // A copy from pageable memory holds up whoever queues it, so those come last.
    if (config().pin_memory) upload();
  }
}

void PlainOffload::finish() { upload(); }

void PlainOffload::upload() {
  for (const op::Copy& copy : std::exchange(uploads_, {})) builder().emit(copy, Stream::upload);
}

}  // namespace parorch
