// Our own kernels: one `launch` for each operation that needs no library. None allocates or waits.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "common/program/ops.hpp"

namespace parorch::cuda {

/// Where an operation's tensors are, and the stream that it runs on.
struct LaunchContext {
  std::byte* arena = nullptr;
  const std::int64_t* offsets = nullptr;  ///< MemoryPlan's.
  cudaStream_t stream = nullptr;

  /// Null for an absent tensor.
  template <class T = void>
  [[nodiscard]] T* at(const Tensor& tensor) const {
    if (!tensor) return nullptr;
    return static_cast<T*>(
        static_cast<void*>(arena + offsets[tensor.buffer] + tensor.offset_bytes()));
  }
};

/// Whether every tensor starts on a 16-byte boundary.
template <class... Tensors>
bool aligned(const Tensors&... tensors) {
  return ((tensors.offset_bytes() % 16 == 0) && ...);
}

void launch(const op::Add& op, const LaunchContext& context);
void launch(const op::CopyMatrix& op, const LaunchContext& context);
void launch(const op::ColumnSum& op, const LaunchContext& context);
void launch(const op::Sum& op, const LaunchContext& context);
void launch(const op::GeluBackward& op, const LaunchContext& context);
void launch(const op::Activate& op, const LaunchContext& context);
void launch(const op::ActivateBackward& op, const LaunchContext& context);
void launch(const op::Quantize& op, const LaunchContext& context);
void launch(const op::Norm& op, const LaunchContext& context);
void launch(const op::NormBackward& op, const LaunchContext& context);
void launch(const op::Rotary& op, const LaunchContext& context);
void launch(const op::QueryKeyNorm& op, const LaunchContext& context);
void launch(const op::QueryKeyNormBackward& op, const LaunchContext& context);
void launch(const op::QueryKeySums& op, const LaunchContext& context);
void launch(const op::Attention& op, const LaunchContext& context);
void launch(const op::AttentionBackward& op, const LaunchContext& context);
void launch(const op::LatentQkv& op, const LaunchContext& context);
void launch(const op::AttentionMerge& op, const LaunchContext& context);
void launch(const op::AttentionSinks& op, const LaunchContext& context);
void launch(const op::AttentionSinksBackward& op, const LaunchContext& context);
void launch(const op::Route& op, const LaunchContext& context);
void launch(const op::RouteBackward& op, const LaunchContext& context);
void launch(const op::SortTokens& op, const LaunchContext& context);
void launch(const op::Permute& op, const LaunchContext& context);
void launch(const op::Unpermute& op, const LaunchContext& context);
void launch(const op::GroupedMatmul& op, const LaunchContext& context);
void launch(const op::GroupedColumnSum& op, const LaunchContext& context);
void launch(const op::Embed& op, const LaunchContext& context);
void launch(const op::EmbedBackward& op, const LaunchContext& context);
void launch(const op::LogitStats& op, const LaunchContext& context);
void launch(const op::CrossEntropy& op, const LaunchContext& context);
void launch(const op::Initialize& op, const LaunchContext& context);
void launch(const op::SumSquares& op, const LaunchContext& context);
void launch(const op::AdamW& op, const LaunchContext& context);
void launch(const op::ScoreColumns& op, const LaunchContext& context);
void launch(const op::SelectColumns& op, const LaunchContext& context);
void launch(const op::ListColumns& op, const LaunchContext& context);
void launch(const op::CountUpdates& op, const LaunchContext& context);
void launch(const op::KeptAdamW& op, const LaunchContext& context);
void launch(const op::Accumulate& op, const LaunchContext& context);

/// Queues both as one kernel, which stores only the cast, and returns true; or queues nothing.
bool launch_together(const op::Activate& op, const op::Quantize& then,
                     const LaunchContext& context);
bool launch_together(const op::ActivateBackward& op, const op::Quantize& then,
                     const LaunchContext& context);

/// Whether its type, sizes and addresses suit the tensor cores. Other grouped matmuls are slow.
inline bool suits_tensor_cores(const op::GroupedMatmul& op) {
  return op.a.type != DType::fp32 && op.outputs % 8 == 0 && op.inputs % 8 == 0 &&
         aligned(op.a, op.b, op.out, op.bias);
}

/// Attention on the tensor cores, in bf16, for heads of a multiple of kFlashHeadMultiple elements.
inline constexpr int kFlashHeadMultiple = 8;
void launch_flash(const op::Attention& op, const LaunchContext& context);
void launch_flash(const op::AttentionBackward& op, const LaunchContext& context);

/// What is left of a matmul's epilogue when cuBLASLt does not do it: adds the optional bias to x
/// in place, and writes GELU(x) to the optional `gelu`.
void launch_epilogue(const Tensor& x, const Tensor& bias, const Tensor& gelu,
                     const LaunchContext& context);

/// Stores `value` in pinned host memory when the stream gets there.
void launch_mark(int* slot, int value, cudaStream_t stream);

/// Stores the device's clock, in nanoseconds, when the stream gets there.
void launch_stamp(std::uint64_t* slot, cudaStream_t stream);

}  // namespace parorch::cuda
