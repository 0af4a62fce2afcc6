#include "common/program/program.hpp"

#include <fmt/format.h>

#include "common/base/error.hpp"

namespace parorch {
namespace {

template <class Enum, std::size_t N>
std::string_view pick_name(Enum value, const std::array<std::string_view, N>& names) {
  return names.at(static_cast<std::size_t>(value));
}

std::string_view phase_name(Phase phase) {
  return pick_name<Phase, 5>(phase, {"set-up", "forward", "recompute", "backward", "update"});
}

}  // namespace

std::optional<int> index_in(const std::vector<Instruction>& list, const Instruction& instruction) {
  const std::less<> before;
  if (before(&instruction, list.data()) || !before(&instruction, list.data() + list.size())) {
    return std::nullopt;
  }
  return static_cast<int>(&instruction - list.data());
}

std::string_view name_of(const Op& operation) {
  return std::visit(
      [](const auto& body) {
        if constexpr (requires { body.name(); }) return body.name();
        return body.kName;
      },
      operation);
}

std::string_view name_of(Group group) {
  return pick_name<Group, kGroups>(group, {"data", "tensor", "pipeline", "embedding", "expert",
                                           "expert-data", "context", "replica"});
}

std::string_view name_of(Stream stream) {
  return pick_name<Stream, kStreams>(
      stream, {"main", "gradient", "update", "data", "pipeline", "tensor", "context", "replica",
               "download", "host", "upload"});
}

std::string_view name_of(MemoryKind kind) {
  return pick_name<MemoryKind, kMemoryKinds>(
      kind, {"weights", "gradients", "optimizer_states", "activations", "buffers"});
}

Stream stream_of(Group group) {
  switch (group) {
    case Group::data:
    case Group::expert_data:
      return Stream::data;
    case Group::pipeline:
    case Group::embedding:
      return Stream::pipeline;
    case Group::tensor:
      return Stream::tensor;
    case Group::context:
      return Stream::context;
    case Group::replica:
      return Stream::replica;
    case Group::expert:
      return Stream::main;
  }
  unreachable();
}

std::optional<Group> group_of(const Op& operation) {
  return std::visit(
      []<class Body>(const Body& body) -> std::optional<Group> {
        if constexpr (op::Communication<Body>) return body.group;
        return std::nullopt;
      },
      operation);
}

bool is_offloaded(const Op& operation) {
  return std::holds_alternative<op::Copy>(operation) ||
         std::visit([]<class Body>(const Body&) { return op::OnHost<Body>; }, operation);
}

bool steps_are_alike(const Program& program) {
  return std::ranges::all_of(program.step, [](const Instruction& i) { return i.when == 0; });
}

std::string describe(const Instruction& instruction) {
  const Label& label = instruction.label;
  std::string text(name_of(instruction.op));
  if (const auto group = group_of(instruction.op)) text += fmt::format(" ({})", name_of(*group));
  text += fmt::format(", {}", phase_name(label.phase));
  if (label.layer >= 0) text += fmt::format(" layer {}", label.layer);
  if (label.microbatch >= 0) text += fmt::format(", microbatch {}", label.microbatch);
  return text;
}

std::string dump(const Program& program) {
  std::string text;
  for (std::size_t i = 0; i < program.step.size(); ++i) {
    const Instruction& instruction = program.step[i];
    text += fmt::format("{:5} {:8} {}:", i, name_of(instruction.stream), describe(instruction));
    for_each_operand(instruction.op, [&](const Tensor& tensor, bool written) {
      text += fmt::format(" {}#{}[{}+{}]", written ? ">" : "", tensor.buffer, tensor.offset,
                          tensor.count);
    });
    for (const int earlier : instruction.after) text += fmt::format(" after {}", earlier);
    if (instruction.when != 0) text += fmt::format(" when {:#b}", instruction.when);
    text += '\n';
  }
  return text;
}

}  // namespace parorch
