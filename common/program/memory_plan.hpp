// Gives every buffer of a program its place in the one allocation that a rank makes on its
// device, or with offload in a second one on the host.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "common/program/program.hpp"

namespace parorch {

inline constexpr std::int64_t kBufferAlignment = 256;

struct MemoryPlan {
  std::vector<std::int64_t> offsets;  ///< In bytes, by buffer. The host's follow the arena's end.
  std::int64_t persistent_bytes = 0;  ///< The arena's start, which holds the persistent buffers.
  std::int64_t arena_bytes = 0;
  /// By MemoryKind, at the step's fullest moment; gaps count as buffers, so they sum to the arena.
  std::array<std::int64_t, kMemoryKinds> kind_bytes{};
  std::int64_t host_bytes = 0;
  std::int64_t pinned_bytes = 0;  ///< The start of the host's.

  [[nodiscard]] bool on_host(const Tensor& tensor) const {
    return offsets[static_cast<std::size_t>(tensor.buffer)] >= arena_bytes;
  }

  [[nodiscard]] std::int64_t offset_of(const Tensor& tensor) const {
    return offsets[static_cast<std::size_t>(tensor.buffer)] + tensor.offset_bytes();
  }
};

MemoryPlan plan_memory(const Program& program);

}  // namespace parorch
