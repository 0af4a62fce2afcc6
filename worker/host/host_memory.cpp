#include "worker/host/host_memory.hpp"

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>

#include "common/base/cgroups.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

/// What the two versions of cgroups call the same things.
struct Dialect {
  std::string_view limit, usage, active_cache, inactive_cache;
};
constexpr Dialect kVersion1 = {"memory.limit_in_bytes", "memory.usage_in_bytes",
                               "total_active_file", "total_inactive_file"};
constexpr Dialect kVersion2 = {"memory.max", "memory.current", "active_file", "inactive_file"};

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

}  // namespace

HostMemory host_memory(const fs::path& root) {
  const auto meminfo_bytes = [&](std::string_view name) {
    const auto kibibytes = read_number(root / "proc/meminfo", name);
    if (!kibibytes) throw std::runtime_error("/proc/meminfo has no " + std::string(name));
    return *kibibytes * 1024;
  };
  HostMemory memory{meminfo_bytes("MemAvailable:"), meminfo_bytes("MemTotal:")};
  for (const fs::path& group : cgroup_folders("memory", root)) {
    for (const Dialect& dialect : {kVersion1, kVersion2}) apply_limit(group, dialect, memory);
  }
  return memory;
}

}  // namespace parorch
