// Queues one operation of any kind on a stream, through our kernels, cuBLASLt, cuDNN or NCCL.
#pragma once

#include <array>
#include <functional>
#include <span>

#include "worker/cuda/communicators.hpp"
#include "worker/cuda/cudnn/attention.hpp"
#include "worker/cuda/fusions.hpp"
#include "worker/cuda/matmul.hpp"
#include "worker/cuda/offload.hpp"
#include "worker/cuda/runtime/handles.hpp"

namespace parorch::cuda {

class Operations {
 public:
  Operations(const Communicators& communicators, bool tune, bool keep_gradients)
      : communicators_(communicators), matmuls_(tune), fusions_(tune, keep_gradients) {}

  /// Tunes and compiles what the instructions need, which may overwrite any of their tensors.
  /// They have one shape of attention. `tick` is called as it gets on.
  void prepare(std::span<const Instruction> instructions, const LaunchContext& context,
               const std::function<void()>& tick);

  /// Queues the first of `instructions`, with the second if they are paired and one kernel does
  /// both. Returns how many it queued.
  int issue(std::span<const Instruction> instructions, const LaunchContext& context);

  /// For a program that has buffers on the host.
  void use(Offloading& offloading) { offloading_ = &offloading; }

  /// What the libraries have been given beside the arena.
  [[nodiscard]] std::int64_t workspace_bytes() const;
  /// "cudnn" or "builtin".
  [[nodiscard]] std::string_view attention() const { return cudnn_ ? "cudnn" : "builtin"; }
  /// Why bf16 attention is not cuDNN's; empty if it is.
  [[nodiscard]] const std::string& cudnn_problem() const { return cudnn_problem_; }

 private:
  void* workspace(Stream stream);
  void issue_alone(const Instruction& instruction, const LaunchContext& context);

  const Communicators& communicators_;
  Offloading* offloading_ = nullptr;
  Matmuls matmuls_;
  Fusions fusions_;
  std::array<DeviceMemory, kStreams> workspaces_;
  std::unique_ptr<CudnnAttention> cudnn_;
  std::string cudnn_problem_;
};

}  // namespace parorch::cuda
