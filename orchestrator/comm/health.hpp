// The verdict on a task's records: fitted latency and bandwidth, and any slow rank or link.
#pragma once

#include "common/analysis/hardware.hpp"
#include "orchestrator/comm/records.hpp"

namespace parorch::comm {

/// Fills in `fit` and `alarms`. The records have their `timing`.
void judge(CollectiveRecords& records, const Task& task, const GroupOutcome& outcome);

/// Fills in `profile`, and raises an alarm where a large message gets under half the profile's
/// bandwidth. Times that say nothing of the fabric are left alone.
void compare_with_profile(CollectiveRecords& records, const Task& task, const Hardware& hardware);

}  // namespace parorch::comm
