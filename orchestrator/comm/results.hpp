// Every kind of result that report, merge and compare take.
#pragma once

#include <filesystem>

#include "orchestrator/record/merge.hpp"

namespace parorch::comm {

struct Results {
  Records records;                           ///< Merged.
  std::vector<std::filesystem::path> files;  ///< That were read.
};

/// Of files and folders: JSON, and nccl-tests' output that is named or lies directly in a folder.
/// Throws InputError for a path that is not there.
Results read_results(const std::vector<std::filesystem::path>& paths, const Warn& warn);

}  // namespace parorch::comm
