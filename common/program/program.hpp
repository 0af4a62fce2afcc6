// One rank's training step as a flat list of instructions. Run in order with blocking
// communication, the list is a valid execution; streams only say what may overlap.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/program/ops.hpp"

namespace parorch {

/// `gradient` and `update` carry computation, the next five the communication of their groups, and
/// the last three an offloaded update on its way to the host and back.
enum class Stream : std::uint8_t {
  main,
  gradient,
  update,
  data,
  pipeline,
  tensor,
  context,
  replica,
  download,
  host,
  upload
};
inline constexpr int kStreams = 11;

constexpr std::size_t index_of(Stream stream) { return static_cast<std::size_t>(stream); }

enum class Phase : std::uint8_t { setup, forward, recompute, backward, update };

struct Label {
  Phase phase = Phase::setup;
  int microbatch = -1;  ///< -1 where there is none, and likewise `layer`.
  int layer = -1;
};

/// Bits that say what is special about a step, where steps differ.
using StepKinds = std::uint8_t;

/// An instruction starts after the earlier ones of its own stream, after those that `after` lists,
/// and, if it is on a side stream, after the earlier ones of the main stream. A list ends with the
/// main stream having waited for all the others.
struct Instruction {
  Op op;
  Stream stream = Stream::main;
  Label label;
  std::vector<int> after;
  /// A back end may do the next instruction in one kernel with this one. That one is on the same
  /// stream and waits for nothing else, and its tensors are in place. What a paired Quantize takes
  /// is read by nothing else, and need not be stored.
  bool paired = false;
  /// Unless 0, only a step of one of these kinds has it. In any other it keeps its place on
  /// its stream, but does nothing and ignores `after`.
  StepKinds when = 0;

  [[nodiscard]] bool runs_on(StepKinds step_kinds) const {
    return when == 0 || (when & step_kinds) != 0;
  }
};

/// The part of one model tensor that this rank updates. Several ranks may hold the same part.
struct ParameterSlice {
  std::string name;       ///< As Hugging Face has it, without a leading "transformer." or "model.".
  std::int64_t rows = 0;  ///< Of the whole tensor as [outputs, inputs]; a vector is one column.
  bool transposed = false;  ///< Checkpoints store it as [inputs, outputs].
  Placement placement;
  Tensor weight, remainder;  ///< The master.
  /// After a step: the whole batch's gradient, before clipping. Under ZenFlow, the window's sum.
  Tensor grad;
  Tensor mean, square;
  Tensor working;  ///< If the master is on the host: the weight that the device computes with.
  /// Only for ZenFlow's matrices: the window's sum of gradients; and in fp32, for each of the
  /// placement's block_columns, 1 if it is kept, and how many updates it has had.
  Tensor pending, kept, updates;
  /// It does not train, so it has only `weight`, in the type that the device computes with.
  bool frozen = false;
  bool is_adapter = false;  ///< One of LoRA's matrices.
};

/// Values that the host writes once. They are computed only then, so that planning does without.
struct Constant {
  Tensor tensor;
  std::function<std::vector<float>()> values;
};

struct Program {
  int rank = 0;
  /// The ranks of each of this rank's groups, in group order; empty where the group is unused.
  std::array<std::vector<int>, kGroups> groups;
  std::vector<Buffer> buffers;
  std::vector<Constant> constants;
  std::vector<ParameterSlice> slices;
  std::vector<Instruction> initialize;  ///< Random weights; not for a model that has its own.
  std::vector<Instruction> step;
  /// `settle` ends the updates that a step has left unfinished, and must run before the slices are
  /// read. With offload, `publish` must run after they have been written. Neither communicates.
  std::vector<Instruction> settle, publish;

  /// This rank's samples within a step's global batch.
  Range samples;
  /// In, int32 [2, samples, seq]: the inputs, then the targets. `isolate_records` adds a third
  /// part, each input's position in its record, and `masked_loss` the count of all targets.
  Tensor tokens;
  Tensor schedule;  ///< In: an op::Schedule.
  Tensor totals;  ///< Out, fp32 [2], alike on all ranks: the mean loss, the squared gradient norm.
  /// Out, by layer, fp32 [2, experts], summed over all steps so far: the tokens of this rank's
  /// samples that chose each expert, and those that it dropped. Tensor ranks have the same.
  std::map<int, Tensor> expert_counts;

  [[nodiscard]] const std::vector<int>& members(Group group) const {
    return groups.at(static_cast<std::size_t>(group));
  }
};

/// When an instruction ran, counted from the start of its step.
struct Span {
  double start_ms = 0;
  double end_ms = 0;
};

/// Where `instruction` is in `list`, if it is that very object.
std::optional<int> index_in(const std::vector<Instruction>& list, const Instruction& instruction);

std::string_view name_of(const Op& operation);
std::string_view name_of(Group group);
std::string_view name_of(Stream stream);
std::string_view name_of(MemoryKind kind);

/// Where a group's communication goes, so that a slow link holds up no other.
Stream stream_of(Group group);

/// The group of a communication, else nothing.
std::optional<Group> group_of(const Op& operation);

/// Whether it is the host's work or a copy to or from there, which leave the device free.
bool is_offloaded(const Op& operation);

/// Whether every step has every instruction.
bool steps_are_alike(const Program& program);

/// For a person: "all-reduce (data), backward layer 3, microbatch 1".
std::string describe(const Instruction& instruction);

/// The step as text, an instruction a line.
std::string dump(const Program& program);

}  // namespace parorch
