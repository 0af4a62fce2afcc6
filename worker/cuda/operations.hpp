// Queues one operation of any kind on a stream, through our kernels, cuBLASLt, cuDNN or NCCL.
#pragma once

#include <array>
#include <functional>
#include <span>

#include "worker/cuda/attention_kernels.hpp"
#include "worker/cuda/communicators.hpp"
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
  /// `tick` is called as it gets on.
  void prepare(std::span<const Instruction> instructions, const LaunchContext& context,
               const std::function<void()>& tick);

  /// Queues the first of `instructions`, with the second if they are paired and one kernel does
  /// both. Returns how many it queued.
  int issue(std::span<const Instruction> instructions, const LaunchContext& context);

  /// For a program that has buffers on the host.
  void use(Offloading& offloading) { offloading_ = &offloading; }

  /// What the libraries have been given beside the arena.
  [[nodiscard]] std::int64_t workspace_bytes() const;
  [[nodiscard]] const AttentionKernels& attention() const { return attention_; }
  /// Where a slower kernel runs than the best.
  [[nodiscard]] std::vector<std::string> notes() const;

 private:
  void* workspace(Stream stream);
  void issue_alone(const Instruction& instruction, const LaunchContext& context);

  const Communicators& communicators_;
  Offloading* offloading_ = nullptr;
  Matmuls matmuls_;
  Fusions fusions_;
  std::array<DeviceMemory, kStreams> workspaces_;
  AttentionKernels attention_;
  bool slow_experts_ = false;
};

}  // namespace parorch::cuda
