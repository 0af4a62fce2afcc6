// A rank's NCCL communicators, one for each group of its program.
#pragma once

#include <nccl.h>

#include <array>
#include <functional>

#include "worker/backend/backend.hpp"
#include "worker/cuda/kernels/launch.hpp"

namespace parorch::cuda {

/// Throws OutOfMemory or CommunicationError.
void check_nccl(ncclResult_t result, std::string_view doing);

struct GroupMember {
  ncclComm_t communicator = nullptr;
  int index = 0;
  int size = 0;

  /// Throws a failure that NCCL has seen in the background, such as a lost peer.
  void poll(std::string_view doing) const;
};

/// Waits for the other ranks. `key` is the group's alone.
GroupMember join_group(const std::string& key, const std::vector<int>& ranks, int rank,
                       Rendezvous& rendezvous);

/// They are never destroyed or aborted, since either can hang; the process's exit frees them.
class Communicators {
 public:
  /// `tick` is called after each group.
  void connect(const Program& program, Rendezvous& rendezvous, const std::function<void()>& tick);

  /// Queues each kind and size of the step's communication once. NCCL chooses an algorithm by both,
  /// and connects it and takes its buffers only on first use. `scratch` has kExerciseBytes.
  void exercise(const Program& program, std::byte* scratch, cudaStream_t stream) const;
  static constexpr std::int64_t kExerciseBytes = std::int64_t{128} << 20;

  void run(const op::AllReduce& op, const LaunchContext& context) const;
  void run(const op::AllGather& op, const LaunchContext& context) const;
  void run(const op::ReduceScatter& op, const LaunchContext& context) const;
  void run(const op::AllToAll& op, const LaunchContext& context) const;
  void run(const op::SendReceive& op, const LaunchContext& context) const;
  void run(const op::Send& op, const LaunchContext& context) const;
  void run(const op::Receive& op, const LaunchContext& context) const;

  /// Polls each.
  void poll() const;

  /// Has NCCL fail, by addressing a rank that does not exist.
  void send_nowhere(cudaStream_t stream) const;

  [[nodiscard]] int count() const;

  /// Communicators on different streams can deadlock unless their kernels start in the order
  /// issued. Whether that is left to the caller: NCCL can see to it from 2.26 on.
  [[nodiscard]] bool needs_ordering() const;

  /// For the record, if the groups' collectives cannot overlap; else empty.
  [[nodiscard]] std::string ordering_note(bool in_graph) const;

  /// The version of the library that was loaded.
  static std::string library_version();

 private:
  [[nodiscard]] ncclComm_t of(Group group) const {
    return members_.at(static_cast<std::size_t>(group)).communicator;
  }

  std::array<GroupMember, kGroups> members_;
};

}  // namespace parorch::cuda
