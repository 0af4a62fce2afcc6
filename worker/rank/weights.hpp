// Gives a rank's arena its first contents.
#pragma once

#include "worker/rank/rank.hpp"

namespace parorch {

/// Writes the program's constants and this rank's pieces of the weights, from the model's files if
/// it has any. Whatever the model's size, it needs a few megabytes of host memory.
void load_weights(Rank& rank);

}  // namespace parorch
