// How long an instruction takes on a hardware profile, with the device and the wires to itself.
#pragma once

#include <span>

#include "common/analysis/hardware.hpp"
#include "common/program/program.hpp"

namespace parorch {

struct Computation {
  std::string_view kind;  ///< "norm", "matmul-nt", "matmul+adamw".
  Workload workload;
  double gpu_slowdown = 1;  ///< In bf16, where another kernel runs than the one that profiles time.
  bool fp8 = false;         ///< A matmul of that type.
};

/// With operands of so many `bytes`.
Computation attention_of(const op::AttentionShape& shape, bool backward, double bytes);

/// Paired instructions are one computation, which counts for the first. Nothing for the second, for
/// a join, for communication and for offloaded work.
std::optional<Computation> computation_at(const std::vector<Instruction>& step, std::size_t index);

/// `operation` must be a communication of the program.
Transfer transfer_of(const Program& program, const Op& operation);

/// Remembers the shapes that it has seen, so each thread needs its own.
class CostModel {
 public:
  CostModel(const Hardware& hardware, DType dtype, int ranks_per_node)
      : hardware_(hardware), dtype_(dtype), ranks_per_node_(ranks_per_node) {}

  /// From the profile's rates alone.
  [[nodiscard]] double nominal_ms(const Workload& workload) const;
  /// The nominal time, scaled as that of the nearest timed shapes of its kind.
  double computation_ms(const Computation& computation);
  /// With `on_node` of its ranks on each node, whose other ranks do the same in their groups.
  [[nodiscard]] double transfer_ms(const Transfer& transfer, int on_node) const;

  /// Of a copy or the host's work, detached or not.
  [[nodiscard]] double offloaded_ms(const Program& program, const Op& operation) const;

  /// For each instruction of the step. `measured_ms`, unless it is empty, has all but
  /// communication's.
  std::vector<double> step_ms(const Program& program, std::span<const double> measured_ms = {});

 private:
  [[nodiscard]] int parties_on_node(const Program& program, const Op& operation) const;

  const Hardware& hardware_;
  DType dtype_;
  int ranks_per_node_;
  std::map<std::pair<std::array<std::int64_t, 3>, std::string_view>, double> scales_;
};

/// Each instruction's time, from a worker's `timeline` of a step on one stream. Reading the clock
/// costs every instruction alike, so all are shortened alike until they add up to `step_ms`, the
/// time of a step without clocks.
std::vector<double> instruction_ms(const Json& timeline, double step_ms);

/// Likewise of a step whose streams ran side by side: all are shortened until the step is.
std::vector<double> overlapped_instruction_ms(const Json& timeline, double step_ms);

}  // namespace parorch
