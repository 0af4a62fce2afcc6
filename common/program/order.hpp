// Which instructions are sure to have ended when a stream's next one starts (vector clocks).
#pragma once

#include <array>
#include <span>
#include <vector>

#include "common/program/program.hpp"

namespace parorch {

class Order {
 public:
  Order();

  /// Takes the next instruction of the list.
  void append(const Instruction& instruction);

  /// Whether instruction `earlier` precedes whatever is appended next on `stream`.
  [[nodiscard]] bool precedes(int earlier, Stream stream) const;

  /// The latest instruction on `stream`, or -1.
  [[nodiscard]] int latest(Stream stream) const;

 private:
  /// For each stream, its last instruction that is known to have ended.
  using Clock = std::array<int, kStreams>;

  std::vector<Stream> streams_;
  std::vector<Clock> clocks_;
  std::array<Clock, kStreams> current_{};
};

/// By instruction: whether it communicates beside the next, which computes and is ready no sooner.
/// A GPU should then launch it first, since a matmul keeps every SM until it ends, whatever the
/// priorities. `waits` has each instruction's `after`, and whatever a back end adds to that.
std::vector<bool> launched_first(std::span<const Instruction> step,
                                 std::span<const std::vector<int>> waits);

}  // namespace parorch
