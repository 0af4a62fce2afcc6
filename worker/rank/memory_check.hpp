// Finds that a config does not fit before anything large is allocated.
#pragma once

#include "worker/rank/rank.hpp"

namespace parorch {

/// Ends the rank as OOM if it is over `memory_limit`, or if the ranks that draw on one pool need
/// more than it has free. The neediest of them takes the blame. No rank of the node returns before
/// all have measured. `topic` names this check among the run's.
void check_memory(Rank& rank, const std::string& topic);

/// For memory that ran out although the check had passed.
std::string memory_hint(const Rank& rank);

}  // namespace parorch
