// Records operations into a program. It derives each instruction's waits from what the operations
// read and write, so that putting one on a side stream cannot cause a race.
#pragma once

#include <vector>

#include "common/program/order.hpp"
#include "common/program/program.hpp"

namespace parorch {

class Builder {
 public:
  /// Without `overlap`, everything goes on the main stream.
  Builder(Program& program, bool overlap) : program_(program), overlap_(overlap) {}

  Tensor persistent(MemoryKind kind, DType type, std::int64_t count);
  /// Takes memory only from its first use to its last.
  Tensor temporary(DType type, std::int64_t count, MemoryKind kind = MemoryKind::activations);
  Tensor on_host(MemorySpace space, DType type, std::int64_t count);

  /// Returns the instruction's index.
  int emit(const Op& operation, Stream stream = Stream::main, StepKinds when = 0);

  /// Emits it on its group's stream.
  int communicate(const op::Communication auto& operation) {
    return emit(operation, stream_of(operation.group));
  }

  /// A matmul and what works on its result, or an update of other weights, as paired instructions.
  /// Nothing else may read a result that an ActivateBackward takes.
  void emit_pair(const Op& matmul, const Op& then, Stream stream = Stream::main);

  /// Makes the main stream wait for an instruction (-1: none). A side stream's temporaries are
  /// free only from then on, so this also bounds memory.
  void join(int instruction);
  void join_all();

  [[nodiscard]] int latest(Stream stream) const { return order_.latest(stream); }
  [[nodiscard]] Program& program() { return program_; }

  /// Given to the instructions that follow.
  Label label;

 private:
  struct Access {
    int instruction;
    Range bytes;
    bool written;
  };

  Tensor add_buffer(const Buffer& buffer, DType type);
  [[nodiscard]] std::vector<int> conflicts(const Op& operation, Stream stream);
  void append(Instruction instruction);

  Program& program_;
  bool overlap_;
  Order order_;
  /// By buffer: the side-stream accesses that the main stream may not have waited for yet.
  std::vector<std::vector<Access>> in_flight_;
};

}  // namespace parorch
