// The keeper stands between the orchestrator and one node's ranks. It starts them, passes on their
// output, socket traffic and exits without judging any of it, and as a subreaper sees to it that no
// descendant outlives it. It speaks orchestrator/process/frames.hpp on standard input and output.
#pragma once

namespace parorch {

/// Returns the exit code when no descendant is left.
int run_keeper();

}  // namespace parorch
