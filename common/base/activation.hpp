// The activation functions of feed-forward networks, which models name and operations compute.
#pragma once

#include <cstdint>
#include <type_traits>

#include "common/base/numbers.hpp"

namespace parorch {

/// `gelu` is the exact one, and `gelu_tanh` its approximation. `clamped_swiglu` is gpt-oss's, and
/// always gated: g · sigmoid(kClampedSlope · g) · (u + 1), with g at most kClampLimit and u within
/// it.
enum class Activation : std::uint8_t { gelu_tanh, gelu, silu, relu, clamped_swiglu };

inline constexpr float kClampedSlope = 1.702F;
inline constexpr float kClampLimit = 7;

/// A function's value and derivative at one point.
struct Curve {
  float value, slope;
};

/// What a gated activation multiplies by, from its up projection.
template <Activation Function>
PARORCH_PORTABLE Curve up_curve(float up) {
  if (Function != Activation::clamped_swiglu) return {up, 1};
  if (up > kClampLimit) return {kClampLimit + 1, 0};
  return up < -kClampLimit ? Curve{1 - kClampLimit, 0} : Curve{up + 1, 1};
}

/// Calls `call(function)` with the function as a std::integral_constant.
template <class Call>
void with_activation(Activation function, Call call) {
  switch (function) {
    case Activation::gelu_tanh:
      return call(std::integral_constant<Activation, Activation::gelu_tanh>());
    case Activation::gelu:
      return call(std::integral_constant<Activation, Activation::gelu>());
    case Activation::silu:
      return call(std::integral_constant<Activation, Activation::silu>());
    case Activation::relu:
      return call(std::integral_constant<Activation, Activation::relu>());
    case Activation::clamped_swiglu:
      return call(std::integral_constant<Activation, Activation::clamped_swiglu>());
  }
}

}  // namespace parorch
