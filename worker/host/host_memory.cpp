#include "worker/host/host_memory.hpp"

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>

namespace parorch {
namespace {

namespace fs = std::filesystem;

/// What the two versions of cgroups call the same things.
struct Dialect {
  std::string_view filesystem, controller, limit, usage, active_cache, inactive_cache;
};
constexpr Dialect kVersion1 = {"cgroup",
                               "memory",
                               "memory.limit_in_bytes",
                               "memory.usage_in_bytes",
                               "total_active_file",
                               "total_inactive_file"};
constexpr Dialect kVersion2 = {"cgroup2",      "", "memory.max", "memory.current", "active_file",
                               "inactive_file"};

/// The number after `name` at the start of a line; with no name, the one that the file starts with.
std::optional<std::int64_t> read_number(const fs::path& path, std::string_view name = {}) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string first;
    if (!name.empty()) words >> first;
    if (std::int64_t value = 0; first == name && words >> value) return value;
  }
  return std::nullopt;
}

bool lists(const std::string& commas, std::string_view item) {
  return ("," + commas + ",").find("," + std::string(item) + ",") != std::string::npos;
}

/// From lines such as "4:memory:/slurm/job_7" and "0::/user.slice".
std::optional<fs::path> own_cgroup(const fs::path& root, const Dialect& dialect) {
  std::ifstream file(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string path;
  while (std::getline(file, id, ':') && std::getline(file, controllers, ':') &&
         std::getline(file, path)) {
    if (lists(controllers, dialect.controller)) return path;
  }
  return std::nullopt;
}

void apply_limit(const fs::path& folder, const Dialect& dialect, HostMemory& memory) {
  const auto limit = read_number(folder / dialect.limit);
  if (!limit) return;
  const std::int64_t cache =
      read_number(folder / "memory.stat", dialect.active_cache).value_or(0) +
      read_number(folder / "memory.stat", dialect.inactive_cache).value_or(0);
  const std::int64_t usage = read_number(folder / dialect.usage).value_or(0);
  const std::int64_t left = *limit - std::clamp<std::int64_t>(usage - cache, 0, *limit);
  memory.total_bytes = std::min(memory.total_bytes, *limit);
  if (left >= memory.free_bytes) return;
  memory.free_bytes = left;
  memory.cgroup = true;
}

void apply_limits(const fs::path& root, const Dialect& dialect, HostMemory& memory) {
  const auto own = own_cgroup(root, dialect);
  if (!own) return;
  std::ifstream mounts(root / "proc/self/mountinfo");
  // "40 36 0:36 TOP MOUNT_POINT rw,relatime - FILESYSTEM cgroup OPTIONS"
  for (std::string line; std::getline(mounts, line);) {
    std::istringstream words(line);
    std::string skipped;
    std::string top;
    std::string mount_point;
    std::string filesystem;
    std::string options;
    words >> skipped >> skipped >> skipped >> top >> mount_point;
    while (words >> skipped && skipped != "-") {
    }
    words >> filesystem >> skipped >> options;
    if (filesystem != dialect.filesystem) continue;
    if (!dialect.controller.empty() && !lists(options, dialect.controller)) continue;
    // In a container the mount starts part of the way down the hierarchy.
    const fs::path below = own->lexically_relative(top);
    if (below.empty() || *below.begin() == "..") continue;
    fs::path folder = root / fs::path(mount_point).relative_path();
    apply_limit(folder, dialect, memory);
    for (const fs::path& name : below) apply_limit(folder /= name, dialect, memory);
  }
}

}  // namespace

HostMemory host_memory(const fs::path& root) {
  const auto meminfo_bytes = [&](std::string_view name) {
    const auto kibibytes = read_number(root / "proc/meminfo", name);
    if (!kibibytes) throw std::runtime_error("/proc/meminfo has no " + std::string(name));
    return *kibibytes * 1024;
  };
  HostMemory memory{meminfo_bytes("MemAvailable:"), meminfo_bytes("MemTotal:")};
  apply_limits(root, kVersion1, memory);
  apply_limits(root, kVersion2, memory);
  return memory;
}

}  // namespace parorch
