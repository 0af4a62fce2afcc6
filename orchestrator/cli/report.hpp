// The report that other commands leave in a results folder.
#pragma once

#include "orchestrator/record/store.hpp"
#include "orchestrator/run/task.hpp"

namespace parorch {

/// Writes report.html beside the folder's results.json, and returns a line that says so. The
/// records are safe by then, so a failure is only a warning.
std::string leave_report(Session& session, const Store& store);

}  // namespace parorch
