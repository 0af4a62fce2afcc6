#include <cmath>

#include "worker/cpu/kernels/host.hpp"
#include "worker/cpu/kernels/vectors.hpp"

namespace parorch::cpu {
namespace {

struct RowStats {
  float mean;
  float scale;  ///< The reciprocal standard deviation.
};

PARORCH_VECTORISED RowStats normalise(const float* x, const float* weight, float offset, float* out,
                                      std::int64_t count, float eps, bool rms) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::int64_t i = 0; i < count; ++i) sum += x[i];
  const float mean = rms ? 0 : sum / static_cast<float>(count);
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (std::int64_t i = 0; i < count; ++i) squares += (x[i] - mean) * (x[i] - mean);
  const float scale = 1 / std::sqrt(squares / static_cast<float>(count) + eps);
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) out[i] = (x[i] - mean) * scale * (weight[i] + offset);
  return {mean, scale};
}

struct BackwardRow {
  const float* grad_out;
  const float* x;
  const float* weight;
  const float* grad_residual;
  float* grad_x;
  float* grad_weight;
  float weight_offset;
};

PARORCH_VECTORISED void normalise_backward(BackwardRow row, RowStats stats, std::int64_t count,
                                           bool rms) {
  // With n the normalised input and g = grad_out · weight:
  // grad_x = scale · (g - mean(g) - n · mean(g · n)), without mean(g) for RMSNorm.
  float sum = 0;
  float product = 0;
#pragma omp simd reduction(+ : sum, product)
  for (std::int64_t i = 0; i < count; ++i) {
    const float weighted = row.grad_out[i] * (row.x[i] - stats.mean) * stats.scale;
    row.grad_weight[i] += weighted;
    sum += row.grad_out[i] * (row.weight[i] + row.weight_offset);
    product += weighted * (row.weight[i] + row.weight_offset);
  }
  const float offset = rms ? 0 : sum / static_cast<float>(count);
  const float slope = stats.scale * product / static_cast<float>(count);
  const bool adds = row.grad_residual != nullptr;
  const float* residual = adds ? row.grad_residual : row.grad_out;
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) {
    const float g = row.grad_out[i] * (row.weight[i] + row.weight_offset);
    const float own = stats.scale * (g - offset - (row.x[i] - stats.mean) * slope);
    const float both = own + residual[i];
    row.grad_x[i] = adds ? both : own;
  }
}

}  // namespace

void run(const op::Norm& op, const Host& host) {
  const float* x = host.floats(op.x);
  const float* weight = host.floats(op.weight);
  const float* bias = host.floats(op.bias);
  const float* residual = host.floats(op.residual);
  float* out = host.floats(op.out);
  float* stats = host.floats(op.stats);
  const std::int64_t columns = op.weight.count;
  host.parallel(op.x.count / columns, op.x.count, [&](std::int64_t r) {
    float* row = out + r * columns;
    const RowStats found =
        normalise(x + r * columns, weight, op.weight_offset, row, columns, op.eps, !op.bias);
    add(row, bias, row, columns);
    add(row, advanced(residual, r * columns), row, columns);
    stats[2 * r] = found.mean;
    stats[2 * r + 1] = found.scale;
  });
}

void run(const op::NormBackward& op, const Host& host) {
  const float* grad_out = host.floats(op.grad_out);
  const float* x = host.floats(op.x);
  const float* weight = host.floats(op.weight);
  const float* stats = host.floats(op.stats);
  const float* grad_residual = host.floats(op.grad_residual);
  float* grad_x = host.floats(op.grad_x);
  float* partial = host.floats(op.partial);
  const std::int64_t columns = op.weight.count;
  const std::int64_t parts = op.partial.count / (op.sums * columns);
  host.parallel(parts, op.x.count, [&](std::int64_t part) {
    float* sums = partial + part * op.sums * columns;
    std::fill_n(sums, op.sums * columns, 0.F);
    const auto add_to_sum = [&](int which, const float* row) {
      if (which < op.sums) add(sums + which * columns, row, sums + which * columns, columns);
    };
    const Range rows = share(op.x.count / columns, part, parts);
    for (std::int64_t r = rows.begin; r < rows.end; ++r) {
      const std::int64_t at = r * columns;
      // These come first because grad_x may overwrite either.
      add_to_sum(1, grad_out + at);
      add_to_sum(2, advanced(grad_residual, at));
      normalise_backward({grad_out + at, x + at, weight, advanced(grad_residual, at), grad_x + at,
                          sums, op.weight_offset},
                         {stats[2 * r], stats[2 * r + 1]}, columns, op.rms);
    }
  });
}

}  // namespace parorch::cpu
