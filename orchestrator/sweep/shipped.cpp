#include "orchestrator/sweep/shipped.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/error.hpp"
#include "common/base/spelling.hpp"
#include "orchestrator/host/environment.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

fs::path shipped_folder() {
  return own_program().parent_path().parent_path() / "share" / "parorch" / "sweeps";
}

bool is_file(const fs::path& path) {
  std::error_code absent;
  return fs::exists(path, absent) && !fs::is_directory(path, absent);
}

}  // namespace

std::vector<std::string> shipped_sweep_names() {
  std::vector<std::string> names;
  std::error_code absent;
  for (const fs::directory_entry& file : fs::directory_iterator(shipped_folder(), absent)) {
    if (file.path().extension() == ".json") names.push_back(file.path().stem());
  }
  std::ranges::sort(names);
  return names;
}

fs::path locate_sweep(const fs::path& typed) {
  if (is_file(typed) || typed.has_parent_path() || typed.has_extension()) return typed;
  fs::path file = typed.string() + ".json";
  if (is_file(file)) return file;
  // Not through the build tree's link, so that {sweep_dir} is the same as under sweeps/NAME.json.
  if (is_file(shipped_folder() / file)) return fs::canonical(shipped_folder() / file);
  const std::vector<std::string> names = shipped_sweep_names();
  if (names.empty()) return typed;
  throw InputError(fmt::format("\"{}\" is neither a file nor a sweep that comes with parorch; {}",
                               typed.string(), suggestion(typed.string(), names)));
}

}  // namespace parorch
