// A sweep file is JSON or YAML, whatever its name.
#pragma once

#include <filesystem>

#include "common/base/json.hpp"

namespace parorch {

/// Throws InputError, which names any other format that it can tell.
Json read_sweep_document(const std::filesystem::path& path);

}  // namespace parorch
