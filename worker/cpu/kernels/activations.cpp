#include <cmath>
#include <numbers>

#include "worker/cpu/kernels/host.hpp"
#include "worker/cpu/kernels/vectors.hpp"

namespace parorch::cpu {
namespace {

// x · (1 + tanh(u)) / 2 is x · sigmoid(2u), and 2u = x · (kLinear + kCubic · x²).
constexpr float kLinear = 2 * 0.7978845608F;
constexpr float kCubic = kLinear * 0.044715F;

[[gnu::always_inline]] inline float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

template <Activation Function>
[[gnu::always_inline]] inline Curve curve_at(float x) {
  if constexpr (Function == Activation::gelu_tanh) {
    const float gate = sigmoid(x * (kLinear + kCubic * x * x));
    return {x * gate, gate * (1 + (1 - gate) * x * (kLinear + 3 * kCubic * x * x))};
  } else if constexpr (Function == Activation::gelu) {
    constexpr float kDensityAtZero =
        std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>;
    const float gate = 0.5F * std::erfc(-x / std::numbers::sqrt2_v<float>);
    return {x * gate, gate + x * kDensityAtZero * exponential(-0.5F * x * x)};
  } else if constexpr (Function == Activation::silu) {
    const float gate = sigmoid(x);
    return {x * gate, gate * (1 + x * (1 - gate))};
  } else if constexpr (Function == Activation::clamped_swiglu) {
    const float g = x > kClampLimit ? kClampLimit : x;
    const float gate = sigmoid(kClampedSlope * g);
    return {g * gate, x > kClampLimit ? 0 : gate * (1 + kClampedSlope * g * (1 - gate))};
  } else {
    return {x < 0 ? 0 : x, x > 0 ? 1.F : 0.F};
  }
}

PARORCH_VECTORISED void gelu_backward(const float* x, float* grad, float* sums,
                                      std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) {
    grad[i] *= curve_at<Activation::gelu_tanh>(x[i]).slope;
    sums[i] += grad[i];
  }
}

/// Here and in the next, the row x has its gate and then its up projection if it is `gated`.
template <Activation Function>
PARORCH_VECTORISED void activate(const float* x, bool gated, float* out, std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) out[i] = curve_at<Function>(x[i]).value;
  if (!gated) return;
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) out[i] *= up_curve<Function>(x[count + i]).value;
}

template <Activation Function>
PARORCH_VECTORISED void activate_backward(const float* grad, bool gated, float* x,
                                          std::int64_t count) {
  if (!gated) {
#pragma omp simd
    for (std::int64_t i = 0; i < count; ++i) x[i] = grad[i] * curve_at<Function>(x[i]).slope;
    return;
  }
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) {
    const Curve gate = curve_at<Function>(x[i]);
    const Curve up = up_curve<Function>(x[count + i]);
    x[i] = grad[i] * up.value * gate.slope;
    x[count + i] = grad[i] * gate.value * up.slope;
  }
}

}  // namespace

void gelu(const float* x, float* out, std::int64_t count) {
  activate<Activation::gelu_tanh>(x, false, out, count);
}

void run(const op::GeluBackward& op, const Host& host) {
  const float* x = host.floats(op.x);
  float* grad = host.floats(op.grad);
  float* partial = host.floats(op.partial);
  const std::int64_t parts = op.partial.count / op.columns;
  host.parallel(parts, op.grad.count, [&](std::int64_t part) {
    float* sums = partial + part * op.columns;
    std::fill_n(sums, op.columns, 0.F);
    const Range rows = share(op.grad.count / op.columns, part, parts);
    for (std::int64_t r = rows.begin; r < rows.end; ++r) {
      gelu_backward(x + r * op.columns, grad + r * op.columns, sums, op.columns);
    }
  });
}

void run(const op::Activate& op, const Host& host) {
  const float* x = host.floats(op.x);
  float* out = host.floats(op.out);
  with_activation(op.function, [&](auto function) {
    host.in_chunks(host.in_use(op.out, op.rows, op.columns), op.columns, op.x.count,
                   [&](Range row) {
                     activate<function()>(x + (op.gated ? 2 : 1) * row.begin, op.gated,
                                          out + row.begin, op.columns);
                   });
  });
}

void run(const op::ActivateBackward& op, const Host& host) {
  const float* grad = host.floats(op.grad_out);
  float* x = host.floats(op.x);
  with_activation(op.function, [&](auto function) {
    host.in_chunks(host.in_use(op.grad_out, op.rows, op.columns), op.columns, op.x.count,
                   [&](Range row) {
                     activate_backward<function()>(grad + row.begin, op.gated,
                                                   x + (op.gated ? 2 : 1) * row.begin, op.columns);
                   });
  });
}

}  // namespace parorch::cpu
