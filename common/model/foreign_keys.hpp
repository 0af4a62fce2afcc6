// Keys that show a config.json to be of another model than its `model_type` says. transformers
// passes over them, and so builds a model of another size.
#pragma once

#include <string>
#include <vector>

#include "common/model/family.hpp"

namespace parorch {

void refuse_experts(const Family& family, const ConfigJson& config);

/// The sizes that are left to the family's defaults, each as "hidden_size 4096". Throws InputError
/// if the config has one of them under another name.
std::vector<std::string> defaulted_sizes(const Family& family, const ConfigJson& config);

}  // namespace parorch
