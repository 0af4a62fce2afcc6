#include "common/base/cgroups.hpp"

#include <algorithm>
#include <fstream>
#include <optional>

#include "common/base/words.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

bool lists(const std::string& commas, std::string_view item) {
  return std::ranges::count(split(commas, ','), item) > 0;
}

/// From lines such as "4:memory:/slurm/job_7", and version 2's "0::/user.slice".
std::optional<fs::path> own_group(const fs::path& root, std::string_view controller) {
  std::ifstream file(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string path;
  while (std::getline(file, id, ':') && std::getline(file, controllers, ':') &&
         std::getline(file, path)) {
    if (controller.empty() ? controllers.empty() : lists(controllers, controller)) return path;
  }
  return std::nullopt;
}

}  // namespace

std::vector<fs::path> cgroup_folders(std::string_view controller, const fs::path& root) {
  constexpr std::size_t kTop = 3;
  constexpr std::size_t kMountPoint = 4;
  std::vector<fs::path> folders;
  std::ifstream mounts(root / "proc/self/mountinfo");
  // "40 36 0:36 TOP MOUNT_POINT rw,relatime - FILESYSTEM cgroup OPTIONS"
  for (std::string line; std::getline(mounts, line);) {
    const std::vector<std::string> words = split(line, ' ');
    const auto dash = std::ranges::find(words, "-");
    if (words.size() <= kMountPoint || words.end() - dash < 3) continue;
    const bool version_2 = dash[1] == "cgroup2";
    if (!version_2 && (dash[1] != "cgroup" || !lists(words.back(), controller))) continue;
    const auto own = own_group(root, version_2 ? "" : controller);
    if (!own) continue;
    // In a container the mount starts part of the way down the hierarchy.
    const fs::path below = own->lexically_relative(words[kTop]);
    if (below.empty() || *below.begin() == "..") continue;
    folders.push_back(root / fs::path(words[kMountPoint]).relative_path());
    for (const fs::path& name : below) {
      if (name != ".") folders.push_back(folders.back() / name);
    }
  }
  std::ranges::reverse(folders);
  return folders;
}

}  // namespace parorch
