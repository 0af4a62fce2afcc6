// From a Hugging Face config.json of transformers 4 or 5, or a preset, to a ModelSpec.
#pragma once

#include <string>
#include <vector>

#include "common/model/spec.hpp"

namespace parorch {

/// Throws InputError, by name, for whatever would change the computation and is not computed here.
/// Dropout is the exception: it is left out.
ModelSpec read_config(const Json& json);

/// With learned positions, a preset's `positions` is its default seq; resolving a config sets it.
std::vector<std::string> preset_names();

/// In any letter case; null if there is none.
const ModelSpec* find_preset(const std::string& name);

}  // namespace parorch
