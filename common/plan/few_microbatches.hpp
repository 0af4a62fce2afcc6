// Once a pipeline is in its stride, each further microbatch adds the same time, and nothing to the
// memory but its tokens. So a long step is predicted from short ones, whatever the batch.
#pragma once

#include "common/plan/predict.hpp"

namespace parorch {

/// As predict.
Prediction predict_quickly(const Config& config, const ModelSpec& model, const Hardware& hardware);

/// The memory of a short step may be a few thousandths less, as its buffers fall elsewhere. This
/// makes it exact, if the whole step takes at most about a second to build.
void make_memory_exact(Prediction& prediction, const Config& config, const ModelSpec& model,
                       const Hardware& hardware);

/// As fullest_memory.
StageMemory fullest_memory_quickly(const Config& config, const ModelSpec& model);

/// About how many instructions predict_quickly builds, which is what it costs.
std::int64_t simulated_instructions(const Config& config, const ModelSpec& model);

}  // namespace parorch
