// Judges a job that parorch did not start, from its logs, with the classifier of its own groups.
#pragma once

#include <string>
#include <vector>

#include "orchestrator/classify/verdict.hpp"

namespace parorch::diagnose {

struct Diagnosis {
  Verdict verdict;
  std::vector<std::string> notes;  ///< What limits the verdict.
};

/// Each path is a file, a folder, or "-". Together they are one job. Throws InputError.
Diagnosis diagnose_logs(const std::vector<std::string>& paths);

}  // namespace parorch::diagnose
