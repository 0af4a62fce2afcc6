// Predicts many layouts, and ranks them.
#pragma once

#include "common/plan/predict.hpp"

namespace parorch {

struct PlannedLayout {
  Config config;
  Prediction prediction;
};

/// Those that fit, fastest first, then the others, smallest first. It takes the most promising
/// layouts first, and leaves out the rest once it has built about `most_instructions`. Where the
/// layouts differ in `recompute`, it adds some that recompute just enough layers to fit.
std::vector<PlannedLayout> rank_layouts(const std::vector<Config>& layouts, const ModelSpec& model,
                                        const Hardware& hardware, std::int64_t most_instructions,
                                        int threads);

}  // namespace parorch
