#include "common/analysis/stand_ins.hpp"

namespace parorch {
namespace {

/// Random, since a device that multiplies zeros draws less power and so runs faster.
Op random_values(const Tensor& tensor) {
  constexpr float kDeviation = 0.02F;
  return op::Initialize{
      .weight = tensor, .key = static_cast<std::uint64_t>(tensor.buffer), .deviation = kDeviation};
}

Op stand_in(const Op& operation, bool after_logit_stats) {
  if (const auto* gather = std::get_if<op::AllGather>(&operation)) {
    // As a maximum and a sum, this gives the softmax about the scale of a real vocabulary's.
    constexpr float kLogitStat = 10;
    if (after_logit_stats) return op::Initialize{.weight = gather->whole, .mean = kLogitStat};
    return random_values(gather->whole);
  }
  // Each peer returns what it is sent, so that the expert ids agree with the rows.
  if (const auto* exchange = std::get_if<op::AllToAll>(&operation))
    return op::CopyMatrix{
        .from = exchange->from, .to = exchange->to, .rows = 1, .columns = exchange->to.count};
  if (const auto* exchange = std::get_if<op::SendReceive>(&operation))
    return random_values(exchange->to);
  if (const auto* receive = std::get_if<op::Receive>(&operation))
    return random_values(receive->data);
  if (const auto* scatter = std::get_if<op::ReduceScatter>(&operation);
      scatter != nullptr && scatter->part.buffer != scatter->whole.buffer) {
    const std::int64_t count = scatter->part.count;
    return op::Add{.a = scatter->whole.slice(0, count),
                   .b = scatter->whole.slice(count, count),
                   .out = scatter->part};
  }
  return op::Join{};
}

}  // namespace

void isolate(Program& program) {
  program.groups = {};
  bool after_logit_stats = false;
  for (Instruction& instruction : program.step) {
    if (group_of(instruction.op)) instruction.op = stand_in(instruction.op, after_logit_stats);
    after_logit_stats = std::holds_alternative<op::LogitStats>(instruction.op);
    instruction.stream = Stream::main;
    instruction.after.clear();
  }
}

}  // namespace parorch
