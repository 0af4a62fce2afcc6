// bf16 attention on cuDNN. CMake builds either frontend.cpp or absent.cpp behind this header.
#pragma once

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>

#include "worker/cuda/kernels/launch.hpp"

namespace parorch::cuda {

/// cuDNN is not in this build, or does not do this shape on this device.
class CudnnUnavailable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The forward and backward pass of one shape.
class CudnnAttention {
 public:
  virtual ~CudnnAttention() = default;
  /// Before the first `run`, and while no other thread compiles: cuDNN captures a stream then,
  /// which a copy on the default stream would break.
  virtual void allocate() = 0;
  virtual void run(const op::Attention& op, const LaunchContext& context) = 0;
  virtual void run(const op::AttentionBackward& op, const LaunchContext& context) = 0;
  /// What it has allocated because the operation's scratch would not do.
  [[nodiscard]] virtual std::int64_t extra_bytes() const = 0;
};

/// Compiles both passes, or takes them from the disk cache. Throws CudnnUnavailable.
std::unique_ptr<CudnnAttention> make_cudnn_attention(const op::AttentionShape& shape,
                                                     std::int64_t scratch_bytes);

std::optional<std::string> cudnn_version();

}  // namespace parorch::cuda
