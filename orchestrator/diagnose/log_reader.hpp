// Reads logs once, in memory that grows with the ranks and not with the lines.
#pragma once

#include <vector>

#include "orchestrator/diagnose/job_log.hpp"
#include "orchestrator/diagnose/log_files.hpp"

namespace parorch::diagnose {

/// The result refers to the files' names. Throws InputError.
JobLog read_logs(const std::vector<LogFile>& files);

}  // namespace parorch::diagnose
