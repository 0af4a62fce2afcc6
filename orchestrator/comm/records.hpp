// The records of a task: one for each case and sibling group. docs/collectives.md has their fields.
#pragma once

#include "orchestrator/comm/task.hpp"
#include "orchestrator/group/group.hpp"
#include "orchestrator/record/collective_record.hpp"

namespace parorch::comm {

/// A hash of the fields that come before `id`.
std::string collective_id(const CollectiveRecord& record);

Ranks member_ranks(const CollectiveRecord& record);

/// With null for all that only a run can tell.
CollectiveRecords list_records(const Task& task);

/// A case that its ranks finished stands, whatever became of the group later. `logs` is the folder
/// of the ranks' logs.
CollectiveRecords measured_records(const Task& task, const GroupOutcome& outcome,
                                   const std::filesystem::path& logs);

}  // namespace parorch::comm
