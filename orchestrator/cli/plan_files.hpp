// The launch files, sweeps and configs that `parorch plan` is asked to write.
#pragma once

#include "orchestrator/cli/planning.hpp"

namespace parorch {

bool writes_plan_files(const Arguments& arguments);

/// Returns what to say of them.
std::string write_plan_files(const Arguments& arguments, const PlannedJob& job, const Plan& plan,
                             const SearchEffort& effort);

}  // namespace parorch
