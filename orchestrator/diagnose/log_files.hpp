// Finds a job's logs, and reads from their paths whose they are.
#pragma once

#include <string>
#include <vector>

#include "orchestrator/diagnose/job_log.hpp"

namespace parorch::diagnose {

struct LogFile {
  std::string path;  ///< "-" for standard input.
  std::string name;  ///< For the evidence.
  Identity owner;
  bool in_folder = false;  ///< Not named itself, so it is passed over if it is not text.
};

/// Folders are searched for what is named like a log. Throws InputError.
std::vector<LogFile> find_logs(const std::vector<std::string>& paths);

}  // namespace parorch::diagnose
