// Puts copies and the host's operations on CUDA's streams. The latter are host functions, so CUDA
// sees every dependency, in a graph too, and no kernel spins. None of them waits for the device, so
// they cannot deadlock, in whatever order the driver's one thread calls them.
#pragma once

#include <map>
#include <optional>

#include "worker/cuda/host_thread.hpp"
#include "worker/cuda/kernels/launch.hpp"
#include "worker/cuda/runtime/handles.hpp"
#include "worker/host/host_side.hpp"

namespace parorch::cuda {

class Offloading {
 public:
  /// As for HostSide. Where the driver refuses to pin the memory, it goes on without.
  /// `beside_nccl`, its operations run on a HostThread.
  Offloading(const MemoryPlan& plan, int threads, bool beside_nccl, std::function<void()> tick);

  /// A copy, or one of op::OnHost, which must stay where it is until it has run for the last time.
  void issue(const Op& operation, const LaunchContext& context);

  /// Without this, `issue` may wait for the stream, and so cannot be captured.
  [[nodiscard]] bool pinned() const { return pinned_ != nullptr; }
  /// Null for a tensor of the device.
  [[nodiscard]] void* on_host(const Tensor& tensor) const;
  void drain() { host_.drain(); }
  /// Adds `offload`, and to `notes`.
  void report(Json& figures) const;

 private:
  struct Call {
    Offloading* self;
    const Op* operation;
  };

  const MemoryPlan& plan_;
  HostSide host_;
  Owned<std::byte*, cudaHostUnregister> pinned_;
  std::string refusal_;
  std::map<const Op*, Call> calls_;
  std::optional<HostThread> thread_;
};

}  // namespace parorch::cuda
