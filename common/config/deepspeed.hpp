// A DeepSpeed JSON as config keys. docs/finetune.md lists what is read.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "common/config/keys.hpp"

namespace parorch {

struct DeepSpeedImport {
  Json keys;  ///< Normalized: the file's, under those that were given.
  /// Each setting that has no effect, with the reason where that is not plain.
  std::vector<std::string> unused;
  std::vector<std::string>
      assumed;  ///< DeepSpeed's defaults that differ from ours, and were taken.
};

/// `given` are normalized keys, and win over the file's. Throws InputError.
DeepSpeedImport import_deepspeed(const std::string& path, const Json& given, const Site& site);

}  // namespace parorch
