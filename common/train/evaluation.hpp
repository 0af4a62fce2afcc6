// The loss without training. It is part of the step, so it needs no memory or kernel of its own.
#pragma once

#include <vector>

#include "common/program/program.hpp"

namespace parorch {

struct Evaluation {
  /// To run in order on every rank, between steps. They change no weight, gradient or state.
  std::vector<Instruction> instructions;
  /// Where they leave each token's loss; absent but on the last stage.
  Tensor losses;
};

Evaluation evaluation_of(const Program& program);

}  // namespace parorch
