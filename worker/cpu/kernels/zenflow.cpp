#include <array>
#include <cmath>

#include "worker/cpu/kernels/host.hpp"

namespace parorch::cpu {

void run(const op::ScoreColumns& op, const Host& host) {
  constexpr std::int64_t kBand = 256;
  const float* grad = host.floats(op.grad);
  float* scores = host.floats(op.scores);
  host.in_chunks(op.strip.width, kBand, op.grad.count, [&](Range band) {
    // In double, so that near scores come in the same order however the ranks split the rows.
    std::array<double, kBand> sums{};
    for (std::int64_t row = 0; row < op.strip.rows(); ++row) {
      for (std::int64_t j = 0; j < band.size(); ++j) {
        if (const std::int64_t i = op.strip.index(row, band.begin + j); i >= 0)
          sums[j] += std::abs(grad[i]);
      }
    }
    for (std::int64_t j = 0; j < band.size(); ++j)
      scores[band.begin + j] += static_cast<float>(sums[j]);
  });
}

void run(const op::SelectColumns& op, const Host& host) {
  const float* scores = host.floats(op.scores);
  float* kept = host.floats(op.kept);
  host.parallel(op.kept.count, op.kept.count * op.scores.count,
                [&](std::int64_t j) { kept[j] = op.keeps(scores, j) ? 1 : 0; });
}

void run(const op::ListColumns& op, const Host& host) {
  const float* kept = host.floats(op.kept);
  auto* columns = static_cast<std::int32_t*>(host.address(op.columns));
  std::fill_n(columns, op.columns.count, 0);
  for (std::int32_t column = 0, slot = 0; column < op.kept.count && slot < op.columns.count;
       ++column) {
    if (kept[column] != 0) columns[slot++] = column + 1;
  }
}

void run(const op::CountUpdates& op, const Host& host) {
  const float* kept = host.floats(op.kept);
  float* updates = host.floats(op.updates);
  float* corrections = host.floats(op.corrections);
  for (std::int64_t column = 0; column < op.kept.count; ++column)
    op.count(kept, updates, corrections, column);
}

void run(const op::KeptAdamW& op, const Host& host) {
  const std::int32_t* columns = host.ids(op.columns);
  const float* grad = host.floats(op.grad);
  const float* corrections = host.floats(op.corrections);
  float* state = host.floats(op.state);
  float* weight = host.floats(op.weight);
  const float lr = op.grad ? *host.floats(op.schedule) : 0;
  const float scale = op::clip_factor(host.floats(op.total_squares), op.clip);
  const std::int64_t slots = op.columns.count;
  const std::int64_t plane = op.state.count / 3;
  host.parallel(op.strip.rows(), op.state.count, [&](std::int64_t row) {
    for (std::int64_t slot = 0; slot < slots; ++slot) {
      const std::int64_t column = columns[slot] - 1;
      const std::int64_t i = op.strip.index(row, column);
      if (i < 0) continue;
      float* own = state + row * slots + slot;
      if (grad != nullptr) {
        *own = op::adamw_step(*own, scale * grad[i], own[plane], own[2 * plane], lr,
                              corrections[2 * column], corrections[2 * column + 1],
                              lr * op.weight_decay);
      }
      weight[i] = *own;
    }
  });
}

void run(const op::Accumulate& op, const Host& host) {
  const float* grad = host.floats(op.grad);
  float* sum = host.floats(op.sum);
  const float scale = op::clip_factor(host.floats(op.total_squares), op.clip);
  host.in_chunks(op.sum.count, op::kSquaresChunk, op.sum.count, [&](Range chunk) {
#pragma omp simd
    for (std::int64_t i = chunk.begin; i < chunk.end; ++i) sum[i] += scale * grad[i];
  });
}

}  // namespace parorch::cpu
