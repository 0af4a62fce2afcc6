// What the planner adds to running: predictions beside measurements, and configs
// that need not run to be known not to fit.
#pragma once

#include "orchestrator/group/group.hpp"
#include "orchestrator/record/training_record.hpp"
#include "orchestrator/run/task.hpp"

namespace parorch {

/// Gives the tasks their profile: `hardware` if it is not empty, else the
/// built-in one of this machine's GPU, if any. With `project` they need one. Throws InputError.
void attach_hardware(Session& session, std::vector<RunTask>& tasks, const std::string& hardware,
                     bool project);

/// Sets the record's `prediction`, if the built-in engine has a profile. Call it once the record is
/// complete.
void add_prediction(TrainingRecord& record, const RunTask& task);

/// The OOM that the worker would report, if a rank's arena alone is more than its device has.
std::optional<GroupOutcome> certain_oom(Host& host, const RunTask& task);

/// The `failure.phase` of such an outcome.
inline constexpr const char* kPredictedPhase = "predicted";

}  // namespace parorch
