// Times device work, for tuning.
#pragma once

#include <functional>
#include <vector>

#include "worker/cuda/runtime/handles.hpp"

namespace parorch::cuda {

/// Queues work on the stream that is timed.
using Work = std::function<void()>;

/// The mean of `runs` in a row.
double time_ms(const Work& work, int runs, cudaStream_t stream);

/// Each one's mean over a few milliseconds. They take turns, so that a clock that drifts with the
/// power drawn treats them alike.
std::vector<double> race_ms(const std::vector<Work>& rivals, cudaStream_t stream);

}  // namespace parorch::cuda
