// Reads a Hugging Face model's config.json, of transformers 4 or 5, and finds its weights.
#pragma once

#include <filesystem>

#include "common/config/model.hpp"

namespace parorch {

/// `path` is a folder or a JSON file; only a file named config.json takes the weights beside it.
/// Throws InputError, by name, for whatever would change the computation and is not computed here.
/// Dropout is the exception: it is left out.
ModelSpec load_hugging_face(const std::filesystem::path& path);

}  // namespace parorch
