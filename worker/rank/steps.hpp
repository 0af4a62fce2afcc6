// The training loop.
#pragma once

#include "worker/rank/rank.hpp"

namespace parorch {

/// Runs and reports the warm-up and the timed steps. The next step is queued while one runs, so the
/// device never waits for the host. Ends the rank as diverged at a loss or norm that is not finite.
void run_steps(Rank& rank);

}  // namespace parorch
