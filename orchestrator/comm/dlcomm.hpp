// Reads DLcomm's config files: named tasks with `order_of_run`, or release 0.1.0's `collective`,
// which is one for the file or one for each kind of group.
#pragma once

#include <filesystem>

#include "orchestrator/comm/task.hpp"

namespace parorch::comm {

/// A `combined` task becomes two of one name. Throws InputError with the file and the line.
std::vector<Task> read_dlcomm_file(const std::filesystem::path& path);

}  // namespace parorch::comm
