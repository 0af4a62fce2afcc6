// Finds a model: a preset, or a Hugging Face config.json with its weights.
#pragma once

#include <string>

#include "common/model/read_config.hpp"

namespace parorch {

/// A preset, a folder or a JSON file; only a file named config.json takes the weights beside it.
/// Or a Hub id whose config is in the cache; it takes no weights, so that it is the same model
/// whatever else is cached. Throws InputError.
ModelSpec load_model(const std::string& name_or_path);

/// Whether the name is one of a Family's `original_presets`.
bool is_original_preset(const std::string& name);

/// The preset that a user means by the name; null if there is none, or a path of that name hides
/// it. None hides an original one.
const ModelSpec* preset_named(const std::string& name);

}  // namespace parorch
