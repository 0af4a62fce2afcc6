#include "orchestrator/keeper/oom_kills.hpp"

#include <fstream>
#include <optional>
#include <string>

#include "common/base/cgroups.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

std::optional<std::int64_t> read_count(const fs::path& file) {
  std::ifstream lines(file);
  std::string name;
  for (std::int64_t count = 0; lines >> name >> count;) {
    if (name == "oom_kill") return count;
  }
  return std::nullopt;
}

/// The nearest one: a version 2 group without the memory controller has none.
fs::path find_counter(const fs::path& root) {
  for (const fs::path& group : cgroup_folders("memory", root)) {
    for (const char* name : {"memory.events", "memory.oom_control"}) {
      if (read_count(group / name)) return group / name;
    }
  }
  return root / "proc/vmstat";
}

}  // namespace

OomKills::OomKills(const fs::path& root)
    : counter_(find_counter(root)), at_start_(read_count(counter_).value_or(0)) {}

std::int64_t OomKills::since_start() const {
  return read_count(counter_).value_or(at_start_) - at_start_;
}

}  // namespace parorch
