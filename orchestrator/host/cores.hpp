// The processor cores that this process may use.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace parorch {

/// The affinity mask's cores, cut to what a cgroup quota or a Slurm allocation allows. Hardware
/// threads of one core are neighbours in the list.
std::vector<int> usable_cores();

/// The tightest CPU quota of the cgroups above the process, version 1 or 2, in cores. `root` holds
/// /proc and /sys.
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

std::string cpu_name();

/// All that is installed.
std::int64_t host_memory_bytes();

}  // namespace parorch
