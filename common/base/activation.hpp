// The activation functions of feed-forward networks, which models name and operations compute.
#pragma once

#include <cstdint>

namespace parorch {

/// `gelu` is the exact one, and `gelu_tanh` its approximation.
enum class Activation : std::uint8_t { gelu_tanh, gelu, silu, relu };

}  // namespace parorch
