// Queues a step on its streams, operation by operation or as one CUDA graph, and leaves marks in
// pinned memory by which the host can tell where each stream is.
#pragma once

#include <array>
#include <atomic>
#include <span>
#include <vector>

#include "worker/cuda/operations.hpp"

namespace parorch::cuda {

using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

class Marks {
 public:
  Marks();
  /// When `stream` gets here, it has entered or left the step's instruction `index`.
  void leave(Stream stream, int index, bool entered, cudaStream_t on) const;
  /// For progress that the host sees by itself.
  void tick() { ++ticks_; }
  /// From any thread.
  [[nodiscard]] Position position() const;

 private:
  PinnedMemory slots_;
  mutable std::atomic<std::int64_t> ticks_ = 0;
  mutable std::array<std::atomic<int>, kStreams> seen_{};
};

class StepRunner {
 public:
  /// `context` has the main stream. With `one_at_a_time`, each communication waits for the one
  /// before.
  StepRunner(const std::vector<Instruction>& step, Operations& operations, const Marks& marks,
             const LaunchContext& context, bool one_at_a_time);

  /// With `stamps`, the device's clock before and after instruction i goes to 2i and 2i + 1,
  /// unless it has no kernel of its own.
  void issue(StepKinds step_kinds, std::uint64_t* stamps);
  Graph capture(StepKinds step_kinds, std::uint64_t* stamps);

  /// On the main stream, whatever the instructions say. They need not be the step's.
  void issue_in_order(std::span<const Instruction> instructions);

 private:
  /// Operations::issue, with names and marks.
  int issue_first(std::span<const Instruction> instructions, cudaStream_t stream);

  const std::vector<Instruction>& step_;
  Operations& operations_;
  const Marks& marks_;
  LaunchContext context_;
  std::array<CudaStream, kStreams> side_streams_;
  Event fork_ = make_event();
  Event launching_ = make_event();  ///< Of the latest instruction that is `launched_first_`.
  std::vector<std::vector<int>> waits_;
  std::vector<bool> launched_first_;
  std::vector<Event> ends_;  ///< Of the instructions that some other waits for.
};

/// A stream's priority. Communication comes first, or computation would keep it from overlapping;
/// then the main stream, whose gaps the others fill.
int urgency_of(Stream stream);

}  // namespace parorch::cuda
