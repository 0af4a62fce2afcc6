// Matmuls of our own for Hopper, which finish each tile with the element-wise work that
// would otherwise be a further pass over memory. Each does exactly what its operations do one after
// the other, so other GPUs lose only speed.
#pragma once

#include "worker/cuda/kernels/launch.hpp"

namespace parorch::cuda::hopper {

/// Whether the current device and these shapes allow the `launch` of the same arguments.
bool supports(const op::Matmul& with_gelu);
bool supports(const op::Matmul& matmul, const op::GeluBackward& then);
bool supports(const op::Matmul& matmul, const op::AdamW& then);
bool supports(const op::Matmul& matmul, const op::Activate& then);
bool supports(const op::Matmul& matmul, const op::ActivateBackward& then);
bool supports(const op::Matmul& matmul, const op::SumSquares& then);
bool supports(const op::GroupedMatmul& op);
bool supports(const op::GroupedMatmul& op, const op::Activate& then);
bool supports(const op::GroupedMatmul& op, const op::ActivateBackward& then);
bool supports(const op::GroupedMatmul& op, const op::SumSquares& then);

void launch(const op::GroupedMatmul& op, const LaunchContext& context);
void launch(const op::GroupedMatmul& op, const op::Activate& then, const LaunchContext& context);
/// Here and with AdamW, `then.squares` has the right total, but is split by tiles.
void launch(const op::GroupedMatmul& op, const op::SumSquares& then, const LaunchContext& context);
/// With an ActivateBackward, here and below, the matmul's result is not written.
void launch(const op::GroupedMatmul& op, const op::ActivateBackward& then,
            const LaunchContext& context);
void launch(const op::Matmul& with_gelu, const LaunchContext& context);
void launch(const op::Matmul& matmul, const op::GeluBackward& then, const LaunchContext& context);
void launch(const op::Matmul& matmul, const op::Activate& then, const LaunchContext& context);
void launch(const op::Matmul& matmul, const op::ActivateBackward& then,
            const LaunchContext& context);
void launch(const op::Matmul& matmul, const op::SumSquares& then, const LaunchContext& context);
/// The update is of the matmul's result, or if it clips, of other weights.
void launch(const op::Matmul& matmul, const op::AdamW& then, bool store_gradient,
            const LaunchContext& context);

}  // namespace parorch::cuda::hopper
