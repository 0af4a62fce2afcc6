#include <cmath>

#include "worker/cpu/kernels/host.hpp"
#include "worker/cpu/kernels/vectors.hpp"

namespace parorch::cpu {
namespace {

void sum_squares(const float* grad, Range chunk, Range counted, float* squares) {
  const Range part = counted.within(chunk);
  const float* first = grad + chunk.begin + part.begin;
  squares[chunk.begin / op::kSquaresChunk] = dot(first, first, part.size());
}

PARORCH_VECTORISED void draw(const op::Initialize& op, std::int64_t first, float* weight,
                             std::int64_t count) {
  const std::uint64_t key = op.key;
  const float mean = op.mean;
  const float deviation = op.deviation;
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) {
    weight[i] = mean + deviation * random_normal(key, static_cast<std::uint64_t>(first + i));
  }
}

struct Update {
  const float* grad;
  float* weight;
  float* mean;
  float* square;
  float grad_scale;
  float step_size;
  float root_correction;
};

PARORCH_VECTORISED void update(Update u, Range range, float kept) {
  constexpr auto kMeanRate = static_cast<float>(1 - op::AdamW::kBeta1);
  constexpr auto kSquareKept = static_cast<float>(op::AdamW::kBeta2);
  constexpr auto kSquareRate = static_cast<float>(1 - op::AdamW::kBeta2);
  constexpr auto kEps = static_cast<float>(op::AdamW::kEps);
#pragma omp simd
  for (std::int64_t i = range.begin; i < range.end; ++i) {
    const float grad = u.grad[i] * u.grad_scale;
    const float mean = u.mean[i] + kMeanRate * (grad - u.mean[i]);
    const float square = kSquareKept * u.square[i] + kSquareRate * grad * grad;
    u.mean[i] = mean;
    u.square[i] = square;
    u.weight[i] =
        u.weight[i] * kept - u.step_size * mean / (std::sqrt(square) * u.root_correction + kEps);
  }
}

}  // namespace

void run(const op::Initialize& op, const Host& host) {
  float* weight = host.floats(op.weight);
  const Placement& place = op.placement;
  host.in_chunks(op.weight.count, op::kSquaresChunk, op.weight.count, [&](Range chunk) {
    for (std::int64_t i = chunk.begin; i < chunk.end;) {
      const std::int64_t count = std::min(chunk.end - i, place.run_from(i));
      draw(op, place.whole_index(i), weight + i, count);
      i += count;
    }
  });
}

void run(const op::SumSquares& op, const Host& host) {
  const float* grad = host.floats(op.grad);
  float* squares = host.floats(op.squares);
  host.in_chunks(op.grad.count, op::kSquaresChunk, op.grad.count,
                 [&](Range chunk) { sum_squares(grad, chunk, op.counted, squares); });
}

void run(const op::AdamW& op, const Host& host) {
  const float* numbers = host.floats(op.schedule);
  const op::Schedule schedule{numbers[0], numbers[1], numbers[2]};
  if (!schedule.is_due()) return;
  const float* total = host.floats(op.total_squares);
  float* squares = host.floats(op.squares);
  const Update u{.grad = host.floats(op.grad),
                 .weight = host.floats(op.weight),
                 .mean = host.floats(op.mean),
                 .square = host.floats(op.square),
                 .grad_scale = op::clip_factor(total, op.clip),
                 .step_size = schedule.lr * schedule.mean_correction,
                 .root_correction = std::sqrt(schedule.square_correction)};
  host.in_chunks(op.grad.count, op::kSquaresChunk, op.grad.count, [&](Range chunk) {
    const Range part = op.decayed.within(chunk);
    const Range decayed{chunk.begin + part.begin, chunk.begin + part.end};
    update(u, {chunk.begin, decayed.begin}, 1);
    update(u, decayed, 1 - schedule.lr * op.weight_decay);
    update(u, {decayed.end, chunk.end}, 1);
    if (squares != nullptr) sum_squares(u.grad, chunk, op.counted, squares);
  });
}

}  // namespace parorch::cpu
