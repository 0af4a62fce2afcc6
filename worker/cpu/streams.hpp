// Runs a step with its streams overlapped, by the rules of Instruction. Each stream of
// communication or offload has a thread. All other computation stays on the caller's, which has the
// kernels' threads to itself: it puts off a side stream's work until that is ready, and does it
// while it would otherwise wait.
#pragma once

#include <array>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "common/program/program.hpp"

namespace parorch::cpu {

class Streams {
 public:
  /// `perform(i)` does instruction i of `step`, and is called from several threads.
  Streams(const std::vector<Instruction>& step, std::function<void(int)> perform);

  /// Throws the first failure of any stream. Others may then be blocked for good, so the process
  /// must end without destroying this.
  void run_step(StepKinds step_kinds = 0);

  /// While the caller of run_step is idle: the oldest communication in progress. Else -1.
  [[nodiscard]] int waiting_in() const;

 private:
  using Lock = std::unique_lock<std::mutex>;

  [[nodiscard]] bool ready(int index) const;
  bool advance(Stream stream, Lock& lock);
  void compute_until(Lock& lock, const std::function<bool()>& condition);
  void serve(const std::stop_token& stop, Stream stream);
  std::deque<int>& queue(Stream stream) { return queues_.at(index_of(stream)); }

  const std::vector<Instruction>& step_;
  std::function<void(int)> perform_;

  mutable std::mutex mutex_;
  std::array<std::condition_variable_any, kStreams> wake_;
  std::array<std::deque<int>, kStreams> queues_;  ///< Issued and not finished, oldest first.
  std::vector<bool> done_;
  StepKinds step_kinds_ = 0;
  bool idle_ = false;
  std::exception_ptr failure_;
  std::vector<std::jthread> threads_;
};

}  // namespace parorch::cpu
