// What `plan`, `explain` and `tune` share: the hardware, and the job that their keys describe.
#pragma once

#include "orchestrator/cli/command.hpp"
#include "orchestrator/plan/job.hpp"

namespace parorch {

Option host_memory_option();
std::vector<Option> prediction_options();
Hardware hardware_to_plan_for(Session& session, const Arguments& arguments);

/// Fetches the model's config if need be, and says what is worth knowing about it.
void announce_job(Session& session, const Json& keys, const Hardware& hardware);

/// Returns what to say of the files. Throws InputError.
std::string export_for_stack(const std::string& folder, const Config& layout,
                             const PlannedJob& job);

int planning_threads(Session& session);

}  // namespace parorch
