#include "common/train/evaluation.hpp"

#include <algorithm>

namespace parorch {
namespace {

/// What is needed whether or not this rank reads its result.
bool is_goal(const Program& program, const Instruction& instruction) {
  const Op& operation = instruction.op;
  if (std::holds_alternative<op::Send>(operation) ||
      std::holds_alternative<op::SendReceive>(operation))
    return instruction.label.phase == Phase::forward;
  if (const auto* gather = std::get_if<op::AllGather>(&operation)) {
    const Buffer& whole = program.buffers[gather->whole.buffer];
    return whole.persistent && whole.kind == MemoryKind::weights;
  }
  return std::holds_alternative<op::CrossEntropy>(operation);
}

}  // namespace

// Backwards through the step, keeping what writes a temporary that something kept will read.
Evaluation evaluation_of(const Program& program) {
  Evaluation evaluation;
  std::vector<bool> needed(program.buffers.size());
  for (auto instruction = program.step.rbegin(); instruction != program.step.rend();
       ++instruction) {
    bool keep = is_goal(program, *instruction);
    for_each_operand(instruction->op, [&](const Tensor& tensor, bool written) {
      keep = keep || (written && needed[tensor.buffer]);
    });
    if (!keep) continue;
    // Written ones too, since an operand that is changed in place counts as written.
    for_each_operand(instruction->op, [&](const Tensor& tensor, bool /*written*/) {
      needed[tensor.buffer] = !program.buffers[tensor.buffer].persistent;
    });
    evaluation.instructions.push_back({instruction->op, Stream::main, instruction->label});
    if (const auto* loss = std::get_if<op::CrossEntropy>(&instruction->op)) {
      evaluation.losses = {loss->losses.buffer, DType::fp32, 0,
                           program.buffers[loss->losses.buffer].bytes / size_of(DType::fp32)};
    }
  }
  std::ranges::reverse(evaluation.instructions);
  return evaluation;
}

}  // namespace parorch
