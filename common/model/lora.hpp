// LoRA as PEFT describes it: target names, and an adapter's folder. All here throws InputError.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "common/model/spec.hpp"

namespace parorch {

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";
/// PEFT puts this before the names that transformers gives.
inline constexpr std::string_view kAdapterPrefix = "base_model.model.";

/// The modules whose names end in one of `targets`; with none, every linear layer of a block.
std::vector<std::string> lora_modules(const ModelSpec& model,
                                      const std::vector<std::string>& targets);

/// The reverse: the shortest targets that name just the modules of `lora`, sorted.
std::vector<std::string> lora_targets(const ModelSpec& model, const LoraSpec& lora);

/// Refuses by name whatever changes the computation and is not in LoraSpec, dropout apart.
LoraSpec read_adapter(const std::filesystem::path& folder, const ModelSpec& model);

/// The adapter_config.json of `lora`, on the model that `base` names.
Json adapter_config(const ModelSpec& model, const LoraSpec& lora, const std::string& base);

}  // namespace parorch
