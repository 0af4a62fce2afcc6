#include <cmath>
#include <limits>
#include <vector>

#include "worker/cpu/kernels/host.hpp"
#include "worker/cpu/kernels/vectors.hpp"

namespace parorch::cpu {
namespace {

/// A row of LogitStats' `stats`.
struct Softmax {
  float largest = -std::numeric_limits<float>::infinity();
  float sum = 0;
  float target = 0;
};
constexpr std::int64_t kStats = 3;

PARORCH_VECTORISED float sum_exponentials(const float* x, float shift, std::int64_t count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::int64_t i = 0; i < count; ++i) sum += exponential(x[i] - shift);
  return sum;
}

Softmax measure(const float* logits, Range vocab, std::int64_t target) {
  // Summed in pieces: one float would round away the many small terms that follow a large one.
  constexpr std::int64_t kPiece = 1024;
  const float largest = maximum(logits, vocab.size());
  double sum = 0;
  for (std::int64_t at = 0; at < vocab.size(); at += kPiece) {
    sum += sum_exponentials(logits + at, largest, std::min(kPiece, vocab.size() - at));
  }
  return {largest, static_cast<float>(sum),
          vocab.contains(target) ? logits[target - vocab.begin] : 0};
}

/// The whole vocabulary's figures for one row, from stats[ranks, rows, 3].
Softmax combine(const float* stats, std::int64_t ranks, std::int64_t rows, std::int64_t row) {
  const auto of = [&](std::int64_t rank) { return stats + (rank * rows + row) * kStats; };
  Softmax whole;
  for (std::int64_t r = 0; r < ranks; ++r) whole.largest = std::max(whole.largest, of(r)[0]);
  for (std::int64_t r = 0; r < ranks; ++r) {
    whole.sum += of(r)[1] * exponential(of(r)[0] - whole.largest);
    whole.target += of(r)[2];
  }
  return whole;
}

}  // namespace

void run(const op::Embed& op, const Host& host) {
  const std::int32_t* ids = host.ids(op.ids);
  const float* table = host.floats(op.table);
  const float* positions = host.floats(op.positions);
  float* out = host.floats(op.out);
  const std::int64_t width = op.out.count / op.ids.count;
  host.parallel(op.ids.count, op.out.count, [&](std::int64_t r) {
    add(op.vocab.contains(ids[r]) ? table + (ids[r] - op.vocab.begin) * width : nullptr,
        positions != nullptr ? positions + r % op.seq * width : nullptr, out + r * width, width);
  });
}

void run(const op::EmbedBackward& op, const Host& host) {
  const std::int32_t* ids = host.ids(op.ids);
  const float* grad_out = host.floats(op.grad_out);
  float* grad_table = host.floats(op.grad_table);
  const std::int64_t width = op.grad_out.count / op.ids.count;
  // Ids repeat, so each thread takes ids of its own and adds their rows in order.
  host.parallel(host.threads, op.grad_out.count, [&](std::int64_t thread) {
    for (std::int64_t r = 0; r < op.ids.count; ++r) {
      if (!op.vocab.contains(ids[r]) || ids[r] % host.threads != thread) continue;
      float* row = grad_table + (ids[r] - op.vocab.begin) * width;
      add(row, grad_out + r * width, row, width);
    }
  });
}

void run(const op::LogitStats& op, const Host& host) {
  const float* logits = host.floats(op.logits);
  const std::int32_t* targets = host.ids(op.targets);
  float* stats = host.floats(op.stats);
  const std::int64_t columns = op.logits.count / op.targets.count;
  host.parallel(op.targets.count, op.logits.count, [&](std::int64_t r) {
    const float* own = logits + r * columns;
    std::vector<float> capped(own, own + (op.soft_cap != 0 ? columns : 0));
    soft_cap(capped.data(), op.soft_cap, columns);
    const Softmax row = measure(capped.empty() ? own : capped.data(), op.vocab, targets[r]);
    stats[r * kStats] = row.largest;
    stats[r * kStats + 1] = row.sum;
    stats[r * kStats + 2] = row.target;
  });
}

void run(const op::CrossEntropy& op, const Host& host) {
  float* logits = host.floats(op.logits);
  const std::int32_t* targets = host.ids(op.targets);
  const float* stats = host.floats(op.stats);
  float* losses = host.floats(op.losses);
  const std::int64_t rows = op.targets.count;
  const std::int64_t columns = op.logits.count / rows;
  const std::int64_t held = std::max<std::int64_t>(op.vocab.size(), 0);
  const float weight = op.counted ? 1 / static_cast<float>(*host.ids(op.counted)) : 1;
  const float scale = op.scale * weight;
  host.parallel(rows, op.logits.count, [&](std::int64_t r) {
    float* row = logits + r * columns;
    if (targets[r] < 0) {
      losses[r] = 0;
      std::fill(row, row + columns, 0.F);
      return;
    }
    soft_cap(row, op.soft_cap, held);
    const std::vector<float> capped(row, row + (op.soft_cap != 0 ? held : 0));
    const Softmax whole = op.stats ? combine(stats, op.stats.count / (rows * kStats), rows, r)
                                   : measure(row, op.vocab, targets[r]);
    losses[r] = weight * (std::log(whole.sum) + (whole.largest - whole.target));
    exponentiate(row, whole.largest, scale / whole.sum, held);
    std::fill(row + held, row + columns, 0.F);
    if (op.vocab.contains(targets[r])) row[targets[r] - op.vocab.begin] -= scale;
    soft_cap_backward(capped.data(), op.soft_cap, row, held);
  });
}

}  // namespace parorch::cpu
