// The keeper stands between the orchestrator and one node's ranks. It starts them, passes on their
// output, socket traffic and exits without judging any of it, and as a subreaper sees to it that no
// descendant outlives it. It speaks orchestrator/process/frames.hpp on standard input and output.
#pragma once

#include <string>

namespace parorch {

/// Returns the exit code when no descendant is left. `step_node` is this node's name where it
/// shares srun's streams with other keepers, and else empty.
int run_keeper(const std::string& step_node);

}  // namespace parorch
