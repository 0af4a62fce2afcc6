// Ranks many layouts in bounded time.
#pragma once

#include <limits>

#include "common/plan/predict.hpp"

namespace parorch {

struct PlannedLayout {
  Config config;
  Prediction prediction;
};

/// Those that fit safely, fastest first; then likewise those too close to call; then the others,
/// smallest first.
void sort_best_first(std::vector<PlannedLayout>& layouts);

inline constexpr std::size_t kUsualEstimated = 200;
inline constexpr std::int64_t kEveryLayout = std::numeric_limits<std::int64_t>::max();

/// The best first. Where the layouts differ in `recompute`, it adds some that recompute just enough
/// layers to fit. There must be a layout.
///
/// Every layout is estimated. For another stack that is the prediction, and the best
/// `most_estimated` are returned. For our own engine, the most promising are simulated until about
/// `most_instructions` have been built, and each corrects the estimates of its neighbours.
/// kEveryLayout returns all.
std::vector<PlannedLayout> rank_layouts(const std::vector<Config>& layouts, const ModelSpec& model,
                                        const Hardware& hardware, std::int64_t most_instructions,
                                        int threads, std::size_t most_estimated = kUsualEstimated);

}  // namespace parorch
