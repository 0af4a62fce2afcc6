// Gives a rank's arena its first contents.
#pragma once

#include "worker/rank/rank.hpp"

namespace parorch {

/// Between floats and an fp32 or bf16 tensor of as many elements, with its optional remainder.
void write_masters(Backend& backend, const Tensor& weight, const Tensor& remainder,
                   const std::vector<float>& masters);
void read_masters(Backend& backend, const Tensor& weight, const Tensor& remainder,
                  std::vector<float>& masters);

/// What no checkpoint has: the program's constants, and the frozen weights.
void load_untrained(Rank& rank);

/// Writes the program's constants and this rank's pieces of the weights, from the model's and the
/// adapter's files where there are any. Whatever the model's size, it needs a few megabytes of host
/// memory.
void load_weights(Rank& rank);

}  // namespace parorch
