// Runs a short helper program, such as sbatch, and keeps what it prints.
#pragma once

#include <string>
#include <vector>

#include "orchestrator/process/spawn.hpp"

namespace parorch {

struct Captured {
  std::string out;
  std::string problem;  ///< How it ended and what it said of that; empty if it exited with 0.
};

/// Kills the program at the deadline. Throws InputError if it cannot be found.
Captured capture(const std::vector<std::string>& command, double deadline_s,
                 const Variables& env = inherited_environment());

}  // namespace parorch
