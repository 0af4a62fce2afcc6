// Turns a checkpoint's master weights into a folder that transformers or PEFT loads.
#pragma once

#include <functional>

#include "common/finetune/recipe.hpp"
#include "common/finetune/snapshot.hpp"
#include "common/model/spec.hpp"

namespace parorch {

/// In a saved model's folder: its History.
inline constexpr const char* kHistoryFile = "finetune.json";

/// Makes `recipe.save`, whole or not at all. `source` is the original's folder or config.json,
/// which gives the config and the tokenizer. `tick` is called every few megabytes.
void save_model(const Snapshot& snapshot, const ModelSpec& model,
                const std::filesystem::path& source, const Recipe& recipe,
                const std::function<void()>& tick);

}  // namespace parorch
