// The two 8-bit formats: E4M3 for weights and activations, and E5M2 for gradients.
#pragma once

#include "common/base/numbers.hpp"

namespace parorch {

/// Tensor cores want every side of an fp8 matrix to be a multiple of this.
inline constexpr int kFp8Multiple = 16;

PARORCH_PORTABLE constexpr float largest_fp8(DType type) {
  return type == DType::e4m3 ? 448 : 57344;
}

/// The power of two by which a tensor is scaled before its cast. It leaves room for the largest
/// magnitude to grow 1.75 times in E4M3, and 14 times in E5M2. NaN if that is not finite.
PARORCH_PORTABLE float fp8_scale(DType type, float amax) {
  if (!std::isfinite(amax)) return NAN;
  constexpr int kFurthest = 60;  // The product of two scales is still a float.
  int exponent = 0;
  frexpf(amax, &exponent);
  exponent = (type == DType::e4m3 ? 8 : 12) - exponent;
  return ldexpf(1, exponent < kFurthest ? exponent : kFurthest);
}

/// The nearest, ties to even, and the largest for what lies beyond.
inline std::uint8_t to_fp8(DType type, float value) {
  if (std::isnan(value)) return 0x7f;
  const int bits = type == DType::e4m3 ? 3 : 2;
  const int lowest = type == DType::e4m3 ? -6 : -14;
  const float size = std::fmin(std::fabs(value), largest_fp8(type));
  const int exponent = size < std::ldexp(1.F, lowest) ? lowest : std::ilogb(size);
  const auto steps = static_cast<int>(std::nearbyint(std::ldexp(size, bits - exponent)));
  return static_cast<std::uint8_t>((std::signbit(value) ? 0x80 : 0) +
                                   (exponent - lowest) * (1 << bits) + steps);
}

inline float from_fp8(DType type, std::uint8_t byte) {
  const int code = byte % 0x80;
  if (code == 0x7f) return NAN;
  const int bits = type == DType::e4m3 ? 3 : 2;
  const int lowest = type == DType::e4m3 ? -6 : -14;
  const int above = code < (1 << bits) ? 0 : code / (1 << bits) - 1;
  const float size =
      std::ldexp(static_cast<float>(code - above * (1 << bits)), lowest + above - bits);
  return byte < 0x80 ? size : -size;
}

}  // namespace parorch
