// The host's side of an offloaded rank, the same under every back end: its memory, its threads and
// its operations.
#pragma once

#include <functional>

#include "common/base/json.hpp"
#include "common/program/memory_plan.hpp"
#include "worker/host/adamw.hpp"
#include "worker/host/arena.hpp"
#include "worker/host/team.hpp"

namespace parorch {

class HostSide {
 public:
  /// Takes the plan's host memory, zeroed, or throws OutOfMemory. `threads` is for a rank that is
  /// not bound to cores. They call `tick` as they get on.
  HostSide(const MemoryPlan& plan, int threads, std::function<void()> tick);

  /// The pinned part comes first.
  [[nodiscard]] std::byte* data() const { return arena_.data(); }
  /// Null for an absent tensor.
  template <class T = void>
  [[nodiscard]] T* address(const Tensor& tensor) const {
    if (!tensor) return nullptr;
    return static_cast<T*>(
        static_cast<void*>(data() + plan_.offset_of(tensor) - plan_.arena_bytes));
  }

  /// One of op::OnHost, from any thread. It waits for nothing but the host's own threads.
  void perform(const Op& operation);
  /// Waits for the detached updates.
  void drain() { team_.wait_for_all(); }

  /// Adds `offload` to a protocol::Report.
  void report(Json& figures) const;

 private:
  [[nodiscard]] Masters masters(const Tensor& weight, const Tensor& remainder) const;
  void finish(Team::Job job);
  void run(const op::HostInitialize& op);
  void run(const op::HostAdamW& op);
  void run(const op::AwaitHost& op);
  void run(const op::MoveKept& op);

  const MemoryPlan& plan_;
  AdamKernel kernel_ = adam_kernels().front();
  Arena arena_;
  Team team_;
};

}  // namespace parorch
