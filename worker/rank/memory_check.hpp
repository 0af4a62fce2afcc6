// Finds that a config does not fit before anything large is allocated.
#pragma once

#include "worker/rank/rank.hpp"

namespace parorch {

inline constexpr const char* kMemoryHint =
    "use less memory with --strategy zero3 over more ranks, a higher --tp or --pp, --recompute "
    "full, or a smaller --micro-batch";

/// Ends the rank as OOM if it is over `memory_limit`, or if the ranks that draw on one pool need
/// more than it has free. The neediest of them takes the blame. No rank of the node returns before
/// all have measured. `topic` names this check among the run's.
void check_memory(Rank& rank, const std::string& topic);

}  // namespace parorch
