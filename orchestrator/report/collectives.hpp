// The records of `parorch comm` in a report.
#pragma once

#include "orchestrator/record/collective_record.hpp"
#include "orchestrator/report/figures.hpp"
#include "orchestrator/report/table.hpp"

namespace parorch::report {

/// One for each kind of machine, timing and size of job, with its alarms and failures.
std::vector<Table> collective_tables(const CollectiveRecords& records);

/// Bandwidth and latency by size, and each pair matrix.
std::vector<Figure> collective_figures(const CollectiveRecords& records);

}  // namespace parorch::report
