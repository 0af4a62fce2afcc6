// What a rank does with the cores that its keeper has bound it to. Unbound, it does nothing.
#pragma once

namespace parorch {

/// No more than the rank has CPUs of its own.
int bound_threads(int asked);

/// Keeps the calling thread off the optimizer's cores for a while, and the threads that it starts
/// meanwhile, such as NCCL's, for good.
class LaunchingThread {
 public:
  LaunchingThread();
  ~LaunchingThread();
  LaunchingThread(const LaunchingThread&) = delete;
  LaunchingThread& operator=(const LaunchingThread&) = delete;
};

}  // namespace parorch
