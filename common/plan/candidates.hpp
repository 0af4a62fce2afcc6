// The layouts that a search chooses among, each with its estimate.
#pragma once

#include <functional>

#include "common/plan/estimate.hpp"

namespace parorch {

struct Candidate {
  Config config;
  double step_ms = 0;
  double arena_bytes = 0;
  double safe_bytes = 0;  ///< The largest arena that fits beyond doubt.
  /// Set if the search chose its `recompute_layers`: what one more layer saves.
  double layer_bytes = 0;
  int stage_layers = 0;
};

/// Where the layouts differ in `recompute`, one that fits only with full recompute also comes with
/// just enough `recompute_layers` to fit.
void for_each_candidate(const std::vector<Config>& layouts, Estimator& estimator,
                        const Hardware& hardware,
                        const std::function<void(Candidate, const Estimate&)>& take);

}  // namespace parorch
