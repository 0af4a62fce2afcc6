// The backward pass of causal attention with grouped queries, for Hopper.
#pragma once

#include "worker/cuda/kernels/launch.hpp"

namespace parorch::cuda::hopper {

/// Whether the current device, the shape and the scratch allow `launch`.
bool supports(const op::AttentionBackward& op);

/// It sums with atomics, so the last digits differ from run to run, as cuDNN's do.
void launch(const op::AttentionBackward& op, const LaunchContext& context);

}  // namespace parorch::cuda::hopper
