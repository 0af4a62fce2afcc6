// Runs a stream's work on the host without holding up the driver. The driver calls all of a
// process's host functions on one thread, NCCL's among them, and NCCL starts its transfers over the
// network from those. So here the host function only hands the work over, and the stream then waits
// for a flag.
#pragma once

#include <functional>
#include <semaphore>
#include <thread>

#include "worker/cuda/runtime/handles.hpp"

namespace parorch::cuda {

/// For one stream at a time.
class HostThread {
 public:
  HostThread();
  ~HostThread();
  HostThread(const HostThread&) = delete;
  HostThread& operator=(const HostThread&) = delete;

  /// From a host function.
  void start(std::function<void()> work);
  /// Has the stream wait until that work is done.
  void queue_wait(cudaStream_t stream) const;

 private:
  [[nodiscard]] std::uint32_t& done() const;

  PinnedMemory flag_;
  std::function<void()> work_;  ///< Empty to end the thread.
  std::counting_semaphore<> started_{0};
  std::jthread thread_;
};

}  // namespace parorch::cuda
