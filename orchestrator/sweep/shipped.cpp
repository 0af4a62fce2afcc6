#include "orchestrator/sweep/shipped.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/error.hpp"
#include "common/base/spelling.hpp"
#include "common/base/words.hpp"
#include "orchestrator/host/environment.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

bool is_file(const fs::path& path) {
  std::error_code absent;
  return fs::exists(path, absent) && !fs::is_directory(path, absent);
}

}  // namespace

std::vector<std::string> shipped_sweep_names() {
  std::vector<std::string> names;
  std::error_code absent;
  for (const fs::directory_entry& file : fs::directory_iterator(shipped_path("sweeps"), absent)) {
    if (file.path().extension() == ".json") names.push_back(file.path().stem());
  }
  std::ranges::sort(names);
  return names;
}

fs::path locate_sweep(const fs::path& typed) {
  if (is_file(typed)) return typed;
  const fs::path shipped = shipped_path("sweeps") / (lower_case(typed.stem().native()) + ".json");
  const bool bare = !typed.has_parent_path() && !typed.has_extension();
  for (const char* extension : {".json", ".yaml", ".yml"}) {
    if (fs::path own = typed.string() + extension; bare && is_file(own)) return own;
  }
  const bool as_in_checkout = typed == "sweeps" / shipped.filename() && !fs::exists("sweeps");
  // Not through the build tree's link, so that {sweep_dir} is the same as under sweeps/NAME.json.
  if ((bare || as_in_checkout) && is_file(shipped)) return fs::canonical(shipped);
  if (is_file(shipped)) {
    throw InputError(
        fmt::format("there is no file {}; the sweep that comes with parorch is named {}",
                    typed.string(), shipped.stem().string()));
  }
  if (!bare) return typed;
  const std::vector<std::string> names = shipped_sweep_names();
  if (names.empty()) return typed;
  throw InputError(fmt::format("\"{}\" is neither a file nor a sweep that comes with parorch; {}",
                               typed.string(), suggestion(typed.string(), names)));
}

}  // namespace parorch
