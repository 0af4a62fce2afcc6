// The activation functions of feed-forward networks, which models name and operations compute.
#pragma once

#include <cstdint>
#include <type_traits>

namespace parorch {

/// `gelu` is the exact one, and `gelu_tanh` its approximation.
enum class Activation : std::uint8_t { gelu_tanh, gelu, silu, relu };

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
  }
}

}  // namespace parorch
