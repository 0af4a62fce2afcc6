// plan --html: from a plan to what its page shows.
#pragma once

#include "orchestrator/plan/job.hpp"

namespace parorch {

/// `command` follows on the best layout.
std::string plan_html(const Plan& plan, const PlannedJob& job, const std::string& command);

}  // namespace parorch
