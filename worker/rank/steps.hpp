// The training loop.
#pragma once

#include "worker/rank/rank.hpp"

namespace parorch {

/// `step` counts from 0.
StepInput step_input(const Config& config, int step, double lr, std::vector<std::int32_t> tokens);

/// Ends the rank as diverged at a loss or norm that is not finite.
void report_step(Rank& rank, int step, const StepResult& result);

/// Of all steps so far; none may be uncollected.
void report_expert_counts(Rank& rank);

/// Runs and reports the warm-up and the timed steps. The next step is queued while one runs, so the
/// device never waits for the host.
void run_steps(Rank& rank);

}  // namespace parorch
