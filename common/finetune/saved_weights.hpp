// Writes a fine-tune's weights as safetensors, a few megabytes at a time.
#pragma once

#include <functional>

#include "common/finetune/snapshot.hpp"
#include "common/model/spec.hpp"

namespace parorch {

struct TunedWeights {
  const Snapshot& snapshot;  ///< Has all that trained.
  const ModelSpec& model;
  DType type;
  std::function<void()> tick;  ///< Called every few megabytes.
};

/// The whole model under transformers' names, with any adapters merged into it. A multimodal one
/// keeps its names and its other parts.
void write_model_weights(const std::filesystem::path& file, const TunedWeights& weights);

/// Only the adapters, under PEFT's names.
void write_adapter_weights(const std::filesystem::path& file, const TunedWeights& weights);

}  // namespace parorch
