// How much memory this process may still take before the kernel would kill something.
#pragma once

#include <cstdint>
#include <filesystem>

namespace parorch {

struct HostMemory {
  std::int64_t free_bytes = 0;  ///< Page cache counts as free, since it is given up on demand.
  std::int64_t total_bytes = 0;
  bool cgroup = false;  ///< A cgroup's limit, and not the machine, sets `free_bytes`.
};

/// The least of the machine's available memory and what each cgroup above the process has left, in
/// version 1 or 2. `root` holds /proc and /sys.
HostMemory host_memory(const std::filesystem::path& root = "/");

}  // namespace parorch
