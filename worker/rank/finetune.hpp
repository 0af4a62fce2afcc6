// A rank's part in `parorch finetune`.
#pragma once

#include "worker/rank/rank.hpp"

namespace parorch {

/// Trains from the latest checkpoint, or else from the model's weights, and saves the result.
void run_finetune(Rank& rank);

}  // namespace parorch
