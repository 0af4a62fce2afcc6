// How evenly a run's tokens were spread over the experts.
#pragma once

#include "orchestrator/record/training_record.hpp"

namespace parorch {

/// Sets `dropped_tokens` and `max_expert_load` from each rank's protocol::kExpertCountsKey, which
/// is null where a rank gave none.
void add_expert_load(TrainingRecord& record, const std::vector<Json>& counts_by_rank);

}  // namespace parorch
