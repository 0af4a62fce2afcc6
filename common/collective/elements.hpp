// The element types of a collective, as the host holds them.
#pragma once

#include <bit>
#include <cstdint>

#include "common/base/error.hpp"

namespace parorch::comm {

/// `float8` is E4M3.
enum class Element : std::uint8_t { float32, float64, float16, bfloat16, int32, int64, float8 };

/// A float narrower than 32 bits. It rounds to the nearest even and serves finite values only.
template <class Bits, unsigned kMantissaBits>
class Minifloat {
 public:
  Minifloat() = default;
  explicit Minifloat(float value) {
    const auto wide = std::bit_cast<std::uint32_t>(value / kScale);
    const std::uint32_t size = wide & 0x7fffffffU;
    const std::uint32_t half = (1U << (kShift - 1)) - 1 + ((size >> kShift) & 1U);
    bits_ = static_cast<Bits>(((wide >> 31U) << kSignBit) | ((size + half) >> kShift));
  }

  operator float() const {
    const std::uint32_t bits = bits_;
    const std::uint32_t size = bits & ((1U << kSignBit) - 1);
    return std::bit_cast<float>(((bits >> kSignBit) << 31U) | (size << kShift)) * kScale;
  }

 private:
  static constexpr unsigned kSignBit = 8 * sizeof(Bits) - 1;
  static constexpr unsigned kShift = 23 - kMantissaBits;
  static constexpr unsigned kBias = (1U << (kSignBit - kMantissaBits - 1)) - 1;
  /// 2 to the difference between float's exponent bias and ours.
  static constexpr float kScale = std::bit_cast<float>((254U - kBias) << 23U);

  Bits bits_ = 0;
};

/// Calls `visit` with a zero of the element's type.
template <class Visit>
auto with_type(Element element, Visit visit) {
  switch (element) {
    case Element::float64:
      return visit(double{});
    case Element::float16:
      return visit(Minifloat<std::uint16_t, 10>{});
    case Element::bfloat16:
      return visit(Minifloat<std::uint16_t, 7>{});
    case Element::int32:
      return visit(std::int32_t{});
    case Element::int64:
      return visit(std::int64_t{});
    case Element::float8:
      return visit(Minifloat<std::uint8_t, 3>{});
    case Element::float32:
      return visit(float{});
  }
  unreachable();
}

inline std::int64_t size_of(Element element) {
  return with_type(element, [](auto zero) -> std::int64_t { return sizeof zero; });
}

}  // namespace parorch::comm
