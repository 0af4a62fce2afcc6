// Finds the control groups that bound this process, in version 1 or 2.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace parorch {

/// The folders of the process's groups under `controller` and of those above them, nearest first.
/// The two versions name their files differently, so a reader may try both in each. `root` holds
/// /proc and /sys.
std::vector<std::filesystem::path> cgroup_folders(std::string_view controller,
                                                  const std::filesystem::path& root);

}  // namespace parorch
