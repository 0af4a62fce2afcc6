// The worker's side of `parorch verify`: reads a rank's tensors around one step and digests them.
#pragma once

#include "common/protocol/digest.hpp"
#include "worker/rank/rank.hpp"

namespace parorch {

/// Runs the step as any other, but with none queued before or after it, and fills `digest`.
StepResult run_inspected_step(Rank& rank, const StepInput& input, protocol::Digest& digest);

}  // namespace parorch
