// Element types, and the bit-level arithmetic that host and device must do alike.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define PARORCH_PORTABLE __host__ __device__ inline
#else
#define PARORCH_PORTABLE inline
#endif

namespace parorch {

enum class DType : std::uint8_t { fp32, bf16, int32, int16, e4m3, e5m2 };

PARORCH_PORTABLE constexpr bool is_fp8(DType type) {
  return type == DType::e4m3 || type == DType::e5m2;
}

constexpr std::int64_t size_of(DType type) {
  return type == DType::fp32 || type == DType::int32 ? 4 : is_fp8(type) ? 1 : 2;
}

PARORCH_PORTABLE constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) {
  return (a + b - 1) / b;
}

PARORCH_PORTABLE constexpr std::int64_t round_up(std::int64_t a, std::int64_t b) {
  return ceil_div(a, b) * b;
}

/// An fp32 master weight, exactly, as its nearest bf16 (ties away from zero) and what is left.
struct SplitFloat {
  std::uint16_t bf16;
  std::int16_t remainder;
};

PARORCH_PORTABLE SplitFloat split_float(float value) {
  std::uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  // Rounding would carry a NaN's payload into the sign and leave a zero.
  if ((bits & 0x7fffffffU) > 0x7f800000U) return {0x7fc0U, 0};
  return {static_cast<std::uint16_t>((bits + 0x8000U) >> 16U), static_cast<std::int16_t>(bits)};
}

PARORCH_PORTABLE float join_float(SplitFloat parts) {
  const std::uint32_t bits = (static_cast<std::uint32_t>(parts.bf16) << 16U) +
                             static_cast<std::uint32_t>(static_cast<std::int32_t>(parts.remainder));
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/// A counter-based generator (SplitMix64's mixer): value `index` of the sequence named `key`.
PARORCH_PORTABLE std::uint64_t random_bits(std::uint64_t key, std::uint64_t index) {
  std::uint64_t z = key + (index + 1) * 0x9e3779b97f4a7c15ULL;
  z = (z ^ (z >> 30U)) * 0xbf58476d1ce4e5b9ULL;
  z = (z ^ (z >> 27U)) * 0x94d049bb133111ebULL;
  return z ^ (z >> 31U);
}

/// Mean 0, variance 1 and close to normal: the sum of four uniform values. It needs no
/// transcendental function, so every back end gets the same bits.
PARORCH_PORTABLE float random_normal(std::uint64_t key, std::uint64_t index) {
  const std::uint64_t bits = random_bits(key, index);
  const auto sum = static_cast<std::int32_t>((bits & 0xffffU) + ((bits >> 16U) & 0xffffU) +
                                             ((bits >> 32U) & 0xffffU) + (bits >> 48U));
  return static_cast<float>(sum - 2 * 0xffff) * (1.7320508F / 65536.0F);
}

}  // namespace parorch
