// Loops over contiguous floats, compiled once for each width of vector unit and chosen when the
// program loads, so that one binary serves every node of a cluster.
#pragma once

#include <bit>
#include <cstdint>

#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ >= 12
#define PARORCH_VECTORISED [[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")]]
#elif defined(__x86_64__) && !defined(__clang__)
#define PARORCH_VECTORISED [[gnu::target_clones("avx512f", "avx2", "default")]]
#else
#define PARORCH_VECTORISED
#endif

namespace parorch::cpu {

/// e^x to 2e-7 relative, without a call or a branch, so that loops over it vectorise. It gives 0
/// where the result would be nearly subnormal, stops growing at x = 88, and keeps a NaN.
[[gnu::always_inline]] inline float exponential(float x) {
  constexpr float kLowest = -87;
  constexpr float kHighest = 88;
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves a nearest integer in the lowest bits.
  const float bounded = x > kHighest ? kHighest : x;
  const float shifted = bounded * 1.44269504F + kRounder;
  const float n = shifted - kRounder;
  // e^x = 2^n · e^r. The first part of ln 2 has so few bits that its product with n is exact.
  const float r = bounded - n * 0.693359375F + n * 2.12194440e-4F;
  const float tail = 1.F / 24 + r * (1.F / 120 + r * (1.F / 720 + r * (1.F / 5040)));
  const float series = 1 + r * (1 + r * (0.5F + r * (1.F / 6 + r * tail)));
  const auto power = std::bit_cast<float>((std::bit_cast<std::uint32_t>(shifted) + 127U) << 23U);
  return x < kLowest ? 0 : series * power;
}

/// out = a + b, either of which may be `out`, or null for zeros.
void add(const float* a, const float* b, float* out, std::int64_t count);
void multiply(float* x, float factor, std::int64_t count);
float dot(const float* a, const float* b, std::int64_t count);
/// -inf if there are none.
float maximum(const float* x, std::int64_t count);
/// Replaces x with factor · e^(x - shift) and returns the sum.
float exponentiate(float* x, float shift, float factor, std::int64_t count);
/// Replaces x with cap · tanh(x / cap), unless the cap is 0.
void soft_cap(float* x, float cap, std::int64_t count);
/// Multiplies `grad` by the slope at which soft_cap gave `capped`.
void soft_cap_backward(const float* capped, float cap, float* grad, std::int64_t count);
/// The tanh form.
void gelu(const float* x, float* out, std::int64_t count);

}  // namespace parorch::cpu
