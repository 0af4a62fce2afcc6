#include "common/train/zenflow.hpp"

#include <algorithm>

#include "common/train/step_kinds.hpp"

namespace parorch {
namespace {

constexpr int kLongestBf16Sum = 8;

}  // namespace

// All of the bucket's, held or not, so that every rank lays its scores out alike.
std::vector<ZenFlow::Matrix> ZenFlow::matrices_of(const Bucket& bucket) const {
  std::vector<Matrix> matrices;
  Range scored;
  Range own;
  for (const Bucket::Entry& entry : bucket.entries) {
    const Region region = entry.parameter.region;
    if (region < Region::partial_matrices || region > Region::split_matrices) continue;
    for (const TensorShard& part : entry.parameter.shards) {
      if (!matrices.empty() && matrices.back().name == part.name) continue;
      const Placement& place = part.placement;
      scored = {scored.end, scored.end + place.columns};
      own = {own.end, own.end + place.block_columns};
      const double keep = config().topk_ratio * static_cast<double>(place.columns);
      matrices.push_back({part.name, scored, own, place.column, static_cast<std::int64_t>(keep),
                          region == Region::split_matrices || mesh_.tensor().index == 0});
    }
  }
  return matrices;
}

Range ZenFlow::add(const Bucket& bucket, const Shard& shard, Range matrices) {
  const auto on_device = [&](std::int64_t count) {
    return builder().persistent(MemoryKind::optimizer_states, DType::fp32, count);
  };
  const DType sum_type = config().update_interval > kLongestBf16Sum ? DType::fp32 : shard.grad.type;
  State state{.host = allocate(shard, matrices, matrices, sum_type),
              .grad = shard.grad,
              .sum = builder().persistent(MemoryKind::gradients, sum_type, shard.grad.count),
              .sharded = shard.window.size() < bucket.count,
              .matrices = matrices_of(bucket)};
  const std::int64_t columns = state.matrices.empty() ? 0 : state.matrices.back().own.end;
  state.kept = on_device(columns);
  state.updates = on_device(columns);
  state.corrections = on_device(2 * columns);
  state.host.whole.corrections = staging(DType::fp32, 2 * columns);
  states_.push_back(std::move(state));
  return matrices;
}

void ZenFlow::adopt(ParameterSlice& slice, Range elements) {
  State& state = states_.back();
  const auto matrix = std::ranges::find(state.matrices, slice.name, &Matrix::name);
  if (matrix != state.matrices.end()) {
    state.host.hold(slice, elements);
    slice.pending = cut_out(state.sum, elements);
    slice.kept = cut_out(state.kept, matrix->own);
    slice.updates = cut_out(state.updates, matrix->own);

    const std::int64_t width = matrix->own.size();
    MatrixBlock block{elements, {width, slice.placement.first % width, elements.size()}};
    // Where ranks split the columns, all the kept ones may fall to one of them.
    if (const std::int64_t slots = std::min(matrix->keep, width); slots > 0) {
      constexpr MemoryKind kKind = MemoryKind::optimizer_states;
      if (!matrix->columns) matrix->columns = builder().persistent(kKind, DType::int32, slots);
      block.state = builder().persistent(kKind, DType::fp32, 3 * block.strip.rows() * slots);
      most_slots_ = std::max(most_slots_, slots);
      most_state_ = std::max(most_state_, block.state.count);
    }
    matrix->blocks.push_back(block);
  }
  slice.grad = cut_out(state.sum, elements);
}

// ---- Selection. It is on the main stream, so that the steps without one wait for nothing of it.

Tensor ZenFlow::score(const State& state) {
  const Tensor scores =
      builder().temporary(DType::fp32, state.matrices.back().scored.end, MemoryKind::buffers);
  builder().emit(op::Zero{scores}, Stream::main, kSelects);
  for (const Matrix& matrix : state.matrices) {
    if (!matrix.scored_here) continue;
    const Tensor own = scores.slice(matrix.scored.begin + matrix.column, matrix.own.size());
    for (const MatrixBlock& block : matrix.blocks) {
      builder().emit(op::ScoreColumns{cut_out(state.grad, block.elements), own, block.strip},
                     Stream::main, kSelects);
    }
  }
  if (mesh_.tensor().size > 1)
    builder().emit(op::AllReduce{Group::tensor, scores}, Stream::main, kSelects);
  if (state.sharded) builder().emit(op::AllReduce{Group::data, scores}, Stream::data, kSelects);
  return scores;
}

/// Brings the state of the columns that are marked as kept to the device, or of the listed ones
/// back to the host.
std::vector<Op> ZenFlow::moves(const State& state, bool back) {
  if (!moving_state_) {
    moving_columns_ = staging(DType::int32, most_slots_);
    moving_state_ = staging(DType::fp32, most_state_);
  }
  const op::HostAdamW& whole = state.host.whole;
  std::vector<Op> list;
  if (back) list.emplace_back(op::AwaitHost{whole.grad, whole.corrections, whole.weight});
  for (const Matrix& matrix : state.matrices) {
    if (!matrix.columns) continue;
    const Tensor columns = moving_columns_.slice(0, matrix.columns.count);
    if (!back) list.emplace_back(op::ListColumns{cut_out(state.kept, matrix.own), matrix.columns});
    list.emplace_back(op::Copy{matrix.columns, columns});
    for (const MatrixBlock& block : matrix.blocks) {
      const op::HostAdamW host = state.host.update_of(block.elements);
      const Tensor moving = moving_state_.slice(0, block.state.count);
      if (back) list.emplace_back(op::Copy{block.state, moving});
      list.emplace_back(op::MoveKept{columns, moving, host.weight, host.remainder, host.mean,
                                     host.square, block.strip, back});
      if (!back) list.emplace_back(op::Copy{moving, block.state});
    }
  }
  return list;
}

void ZenFlow::gradient_final(int bucket) {
  const State& state = states_[bucket];
  if (state.matrices.empty()) return;
  const auto emit = [&](const Op& operation) { builder().emit(operation, Stream::main, kSelects); };
  const Tensor scores = score(state);
  if (config().select_interval > 0) {
    std::ranges::for_each(moves(state, true), emit);
    if (config().overlap_step && state.host.elements.size() > 0)
      emit(op::Copy{state.host.whole.weight, state.host.working});
  }
  for (const Matrix& matrix : state.matrices) {
    if (matrix.blocks.empty()) continue;
    emit(op::SelectColumns{cut_out(scores, matrix.scored), cut_out(state.kept, matrix.own),
                           matrix.column, matrix.keep});
  }
  std::ranges::for_each(moves(state, false), emit);
}

// ---- Updates

op::KeptAdamW ZenFlow::placing(const State& state, const Matrix& matrix, const MatrixBlock& block) {
  return {.columns = matrix.columns,
          .state = block.state,
          .weight = cut_out(state.host.working, block.elements.within(state.host.elements)),
          .strip = block.strip};
}

void ZenFlow::update(int bucket, const Tensor& total_squares) {
  const State& state = states_[bucket];
  const auto clip = static_cast<float>(config().clip);
  builder().emit(op::Zero{state.sum}, Stream::update, kOpensWindow);
  builder().emit(op::Accumulate{state.grad, total_squares, state.sum, clip}, Stream::update);
  if (state.host.elements.size() == 0) return;

  builder().emit(op::CountUpdates{state.kept, state.updates, state.corrections}, Stream::update);
  for (const Matrix& matrix : state.matrices) {
    for (const MatrixBlock& block : matrix.blocks) {
      if (!block.state) continue;
      op::KeptAdamW update = placing(state, matrix, block);
      update.grad = cut_out(state.grad, block.elements);
      update.schedule = builder().program().schedule;
      update.corrections = cut_out(state.corrections, matrix.own, 2);
      update.total_squares = total_squares;
      update.weight_decay = static_cast<float>(config().weight_decay);
      update.clip = clip;
      builder().emit(update, Stream::update);
    }
  }
  download_schedule();
  if (config().full_warm_up_rounds > 0) update_on_host(state, kWarmsUp, 1, false);
  update_on_host(state, kClosesWindow, config().update_interval, config().overlap_step);
}

/// With `late`, the weights that go up are the previous window's, and this one's work is detached.
void ZenFlow::update_on_host(const State& state, StepKinds when, int steps, bool late) {
  const op::HostAdamW& whole = state.host.whole;
  const auto emit = [&](const Op& operation, Stream stream) {
    builder().emit(operation, stream, when);
  };
  const auto upload = [&] {
    emit(op::Copy{whole.weight, state.host.working}, Stream::upload);
    for (const Matrix& matrix : state.matrices) {
      for (const MatrixBlock& block : matrix.blocks) {
        if (block.state) emit(placing(state, matrix, block), Stream::upload);
      }
    }
  };
  if (late) {
    emit(op::AwaitHost{whole.grad, whole.corrections, whole.weight}, Stream::host);
    upload();
  }
  emit(op::CountUpdates{state.kept, state.updates, state.corrections, false}, Stream::download);
  emit(op::Copy{state.corrections, whole.corrections}, Stream::download);
  emit(op::Copy{cut_out(state.sum, state.host.elements), whole.grad}, Stream::download);
  for (const Matrix& matrix : state.matrices) {
    for (const MatrixBlock& block : matrix.blocks) {
      op::HostAdamW update = state.host.update_of(block.elements);
      update.corrections = cut_out(whole.corrections, matrix.own, 2);
      update.first_column = block.strip.first;
      update.scale = 1 / static_cast<float>(steps);
      update.detached = late;
      emit(update, Stream::host);
    }
  }
  if (!late) upload();
}

void ZenFlow::finish() {
  Program& program = builder().program();
  for (const State& state : states_) {
    for (const Op& operation : moves(state, true)) program.settle.push_back({operation});
    for (const Op& operation : moves(state, false)) program.publish.push_back({operation});
  }
}

}  // namespace parorch
