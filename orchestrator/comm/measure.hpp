// Runs a task of the collective benchmark to its saved records.
#pragma once

#include "common/analysis/hardware.hpp"
#include "orchestrator/comm/task.hpp"
#include "orchestrator/record/collective_record.hpp"
#include "orchestrator/record/store.hpp"

namespace parorch::comm {

/// Without `hardware`, they are compared with the built-in profile of the GPU, if there is one.
CollectiveRecords measure(Session& session, const Task& task, const Store& store,
                          std::optional<Hardware> hardware);

}  // namespace parorch::comm
