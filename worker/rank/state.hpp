// A rank's weights and optimizer state, to and from a checkpoint. No step may be uncollected.
#pragma once

#include "common/finetune/snapshot.hpp"
#include "worker/rank/rank.hpp"

namespace parorch {

/// Every rank calls it. What several ranks hold is written by one of them.
void save_state(Rank& rank, const std::filesystem::path& checkpoints, const History& history);

void restore_state(Rank& rank, const Snapshot& snapshot);

}  // namespace parorch
