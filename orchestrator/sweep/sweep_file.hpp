// A sweep file, checked and multiplied out. docs/sweeps.md describes the format.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "common/base/json.hpp"

namespace parorch {

/// Each entry is an object of normalized keys.
struct SweepFile {
  std::filesystem::path path;
  std::string name;
  std::vector<Json> matrix;   ///< The cross product, over the defaults; the first axis is slowest.
  std::vector<Json> exclude;  ///< Patterns for `matrix`.
  std::vector<Json> include;  ///< Over the defaults.
};

/// Of a path or a shipped sweep's name. Throws InputError with the place in the file.
SweepFile read_sweep_file(const std::filesystem::path& typed);

}  // namespace parorch
