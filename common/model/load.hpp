// Finds a model: a preset, or a Hugging Face config.json with its weights.
#pragma once

#include <filesystem>
#include <string>

#include "common/model/read_config.hpp"

namespace parorch {

/// A preset, a folder or a JSON file; only a file named config.json takes the weights beside it.
/// Or a Hub id whose config is in the cache; it takes no weights, so that it is the same model
/// whatever else is cached. Throws InputError.
ModelSpec load_model(const std::string& name_or_path);

/// The config.json of a folder, a file or a cached Hub id.
std::filesystem::path config_file_of(const std::string& model);

/// Whether the name is one of a Family's `reserved_presets`.
bool is_reserved_preset(const std::string& name);

/// The preset that a user means by the name; null if there is none, or a path of that name hides
/// it. None hides a reserved one.
const ModelSpec* preset_named(const std::string& name);

}  // namespace parorch
