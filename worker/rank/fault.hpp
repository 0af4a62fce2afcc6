// The `fault` key: real failures, to show that they are contained and named rightly.
#pragma once

#include "worker/rank/rank.hpp"

namespace parorch {

/// Runs a step on any rank, with none queued, and makes the config's fault in the middle of it if
/// this is the rank that it names.
StepResult run_faulty_step(Rank& rank, const StepInput& input);

}  // namespace parorch
