// To sbatch, an SBATCH_* variable counts for more than the #SBATCH lines of a script.
#pragma once

#include <string>

#include "orchestrator/process/spawn.hpp"

namespace parorch {

/// `env` without the variables that would overrule the script or change the shape of its job. A
/// default that the script leaves open, such as SBATCH_ACCOUNT, stays.
Variables sbatch_environment(const std::string& script, Variables env);

}  // namespace parorch
