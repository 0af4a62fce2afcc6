// Threads that share out ranges of work. Jobs are taken in order, a chunk at a time, so a core that
// is slowed holds nothing up; a thread goes on to the next job while others end the last.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <thread>
#include <vector>

#include "common/program/tensor.hpp"

namespace parorch {

class Team {
 public:
  struct Job {
    std::function<void(Range)> task;  ///< It must not throw.
    std::int64_t count = 0;
    std::int64_t chunk = 1;
    int name = 0;            ///< By which to wait for it; several jobs may have the same.
    std::int64_t bytes = 0;  ///< What it moves, if that is to count in `gb_per_s`.
  };

  /// One thread on each of `cpus`; if there are none, `threads` that may run anywhere. They call
  /// `tick` after each chunk.
  Team(const std::vector<int>& cpus, int threads, std::function<void()> tick);

  /// From any thread, and likewise the rest. The job must not depend on any that has not ended.
  void start(Job job);
  void wait(int name);
  void wait_for_all();

  [[nodiscard]] int size() const { return static_cast<int>(threads_.size()); }
  /// Over the time in which a job with `bytes` was there to be done; 0 before the first has ended.
  [[nodiscard]] double gb_per_s() const;

 private:
  using Clock = std::chrono::steady_clock;
  struct Running {
    explicit Running(Job given) : job(std::move(given)) {}
    Job job;
    std::atomic<std::int64_t> next = 0;
    int workers = 0;
  };

  void serve(const std::stop_token& stop);

  std::function<void()> tick_;
  mutable std::mutex mutex_;
  std::condition_variable_any started_;
  std::condition_variable ended_;
  std::list<Running> jobs_;
  int counted_jobs_ = 0;
  Clock::time_point counted_to_;
  Clock::duration busy_{};
  std::int64_t moved_bytes_ = 0;
  std::vector<std::jthread> threads_;
};

}  // namespace parorch
