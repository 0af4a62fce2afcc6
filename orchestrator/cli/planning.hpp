// What `plan` and `explain` share: the hardware, and the job that their keys describe.
#pragma once

#include "orchestrator/cli/command.hpp"
#include "orchestrator/plan/job.hpp"

namespace parorch {

std::vector<Option> prediction_options();
Hardware hardware_to_plan_for(Session& session, const Arguments& arguments);

/// Fetches the model's config if need be, and says what is worth knowing about it.
void announce_job(Session& session, const Json& keys, const Hardware& hardware);

int planning_threads(Session& session);

/// The keys that neither command takes.
inline const std::vector<std::string> kKeysOfRuns = {"command", "params", "launcher", "measure",
                                                     "step_pattern"};

}  // namespace parorch
