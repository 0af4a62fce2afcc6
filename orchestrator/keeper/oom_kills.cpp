#include "orchestrator/keeper/oom_kills.hpp"

#include <fstream>
#include <optional>
#include <string>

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

/// The nearest such file at or above the group. A v2 group without the memory controller has none,
/// and a container mounts its own group as the top.
std::optional<fs::path> nearest(const fs::path& mount, fs::path group, const char* name) {
  for (;; group = group.parent_path()) {
    fs::path file = mount / group / name;
    if (read_count(file)) return file;
    if (group.empty()) return std::nullopt;
  }
}

fs::path find_counter(const fs::path& root) {
  const fs::path mount = root / "sys/fs/cgroup";
  std::ifstream lines(root / "proc/self/cgroup");
  // Each line is "number:controllers:path".
  for (std::string line; std::getline(lines, line);) {
    const std::size_t first = line.find(':');
    const std::size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    const fs::path group = fs::path(line.substr(second + 1)).relative_path();
    std::optional<fs::path> file;
    if (controllers.empty()) {
      file = nearest(mount, group, "memory.events");
    } else if (controllers.find("memory") != std::string::npos) {
      file = nearest(mount / controllers, group, "memory.oom_control");
    }
    if (file) return *file;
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
