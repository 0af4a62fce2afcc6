#include "worker/cpu/kernels/host.hpp"
#include "worker/cpu/kernels/vectors.hpp"

namespace parorch::cpu {
namespace {

// x · (1 + tanh(u)) / 2 is x · sigmoid(2u), and 2u = x · (kLinear + kCubic · x²).
constexpr float kLinear = 2 * 0.7978845608F;
constexpr float kCubic = kLinear * 0.044715F;

[[gnu::always_inline]] inline float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

PARORCH_VECTORISED void gelu_backward(const float* x, float* grad, float* sums,
                                      std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) {
    const float square = x[i] * x[i];
    const float gate = sigmoid(x[i] * (kLinear + kCubic * square));
    grad[i] *= gate * (1 + (1 - gate) * x[i] * (kLinear + 3 * kCubic * square));
    sums[i] += grad[i];
  }
}

PARORCH_VECTORISED void swiglu(const float* gate, const float* up, float* out, std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) out[i] = gate[i] * sigmoid(gate[i]) * up[i];
}

PARORCH_VECTORISED void swiglu_backward(const float* grad, float* gate, float* up,
                                        std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) {
    const float x = gate[i];
    const float open = sigmoid(x);
    gate[i] = grad[i] * up[i] * open * (1 + x * (1 - open));
    up[i] = grad[i] * x * open;
  }
}

}  // namespace

PARORCH_VECTORISED void gelu(const float* x, float* out, std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) {
    out[i] = x[i] * sigmoid(x[i] * (kLinear + kCubic * x[i] * x[i]));
  }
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

void run(const op::Swiglu& op, const Host& host) {
  const float* x = host.floats(op.x);
  float* out = host.floats(op.out);
  host.in_chunks(op.out.count, op.columns, op.x.count, [&](Range row) {
    const float* gate = x + 2 * row.begin;
    swiglu(gate, gate + op.columns, out + row.begin, op.columns);
  });
}

void run(const op::SwigluBackward& op, const Host& host) {
  const float* grad = host.floats(op.grad_out);
  float* x = host.floats(op.x);
  host.in_chunks(op.grad_out.count, op.columns, op.x.count, [&](Range row) {
    float* gate = x + 2 * row.begin;
    swiglu_backward(grad + row.begin, gate, gate + op.columns, op.columns);
  });
}

}  // namespace parorch::cpu
