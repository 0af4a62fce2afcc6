// ZenFlow's steps differ, so the median step says nothing of its speed. Whole windows do.
#pragma once

#include "common/config/config.hpp"
#include "orchestrator/record/speed.hpp"

namespace parorch {

/// Gives the mean step of each whole window, counted back from the last step. With reselection a
/// window is `select_interval` long, if the steps allow. Too few steps for one give their mean.
Sampler window_means(const Config& config);

/// Sets `zenflow`, and a note if no whole window was timed.
void add_window_times(TrainingRecord& record, const std::vector<Round>& rounds,
                      const Config& config);

}  // namespace parorch
