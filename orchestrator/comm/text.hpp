// The records of `parorch comm` as text for a terminal.
#pragma once

#include <string>

#include "orchestrator/record/collective_record.hpp"

namespace parorch::comm {

/// One task's records, run or only listed: a table, or for pairs a matrix; then fits and failures.
std::string format_task(const CollectiveRecords& records);

/// Of all tasks: the transports, and each alarm once.
std::string format_verdict(const CollectiveRecords& records);

}  // namespace parorch::comm
