#include "worker/cpu/kernels/vectors.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace parorch::cpu {

PARORCH_VECTORISED void add(const float* a, const float* b, float* out, std::int64_t count) {
  if (a != nullptr && b != nullptr) {
#pragma omp simd
    for (std::int64_t i = 0; i < count; ++i) out[i] = a[i] + b[i];
  } else if (const float* only = a != nullptr ? a : b; only == nullptr) {
    std::fill_n(out, count, 0.F);
  } else if (only != out) {
    std::copy_n(only, count, out);
  }
}

PARORCH_VECTORISED void multiply(float* x, float factor, std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) x[i] *= factor;
}

PARORCH_VECTORISED float dot(const float* a, const float* b, std::int64_t count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

PARORCH_VECTORISED float maximum(const float* x, std::int64_t count) {
  float largest = -std::numeric_limits<float>::infinity();
#pragma omp simd reduction(max : largest)
  for (std::int64_t i = 0; i < count; ++i) largest = x[i] > largest ? x[i] : largest;
  return largest;
}

PARORCH_VECTORISED float exponentiate(float* x, float shift, float factor, std::int64_t count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::int64_t i = 0; i < count; ++i) {
    x[i] = factor * exponential(x[i] - shift);
    sum += x[i];
  }
  return sum;
}

void soft_cap(float* x, float cap, std::int64_t count) {
  for (std::int64_t i = 0; cap != 0 && i < count; ++i) x[i] = cap * std::tanh(x[i] / cap);
}

void soft_cap_backward(const float* capped, float cap, float* grad, std::int64_t count) {
  for (std::int64_t i = 0; cap != 0 && i < count; ++i)
    grad[i] *= 1 - (capped[i] / cap) * (capped[i] / cap);
}

}  // namespace parorch::cpu
