// What runs beside tensor-parallel collectives, and which of the two a GPU launches first.
#include <doctest/doctest.h>

#include <algorithm>

#include "common/program/order.hpp"
#include "tests/program/layouts.hpp"

namespace parorch::test {
namespace {

std::vector<std::vector<int>> waits_of(const std::vector<Instruction>& step) {
  std::vector<std::vector<int>> waits(step.size());
  std::ranges::transform(step, waits.begin(), &Instruction::after);
  return waits;
}

bool is_weight_gradient(const Instruction& instruction) {
  return instruction.stream == Stream::gradient &&
         std::holds_alternative<op::Matmul>(instruction.op);
}

/// A block's matmuls and tensor-parallel collectives in the backward pass, as a line of words.
std::string backward_of_block(const Layout& layout) {
  const auto step = build_step(layout.config, layout.model, 0).step;
  const std::vector<bool> first = launched_first(step, waits_of(step));
  std::string words;
  for (std::size_t i = 0; i < step.size(); ++i) {
    const Instruction& instruction = step[i];
    const Label& label = instruction.label;
    if (label.phase != Phase::backward || label.layer != 1 || label.microbatch != 0) continue;
    if (group_of(instruction.op)) {
      words += std::string(name_of(instruction.op)) + (first[i] ? "! " : " ");
    } else if (std::holds_alternative<op::Matmul>(instruction.op)) {
      words += is_weight_gradient(instruction) ? "wgrad " : "dgrad ";
    }
  }
  return words;
}

TEST_CASE("a branch's weight gradients both run beside the reduction of its input gradient") {
  Layout layout = large_layout(Strategy::megatron, 1, 4);
  layout.config.micro_batch /= 2;
  const auto twice = [](const std::string& branch) { return branch + branch; };
  CHECK(backward_of_block(layout) == twice("dgrad dgrad all-reduce! wgrad wgrad "));
  layout.config.sequence_parallel = true;
  CHECK(backward_of_block(layout) ==
        twice("all-gather dgrad all-gather! dgrad reduce-scatter! wgrad wgrad "));
  layout.config.tp = layout.config.ranks = 1;
  layout.config.sequence_parallel = false;
  CHECK(backward_of_block(layout) == twice("dgrad wgrad dgrad wgrad "));
}

TEST_CASE("launching a collective first makes no computation wait for anything else") {
  const Instruction gather{op::AllGather{}, Stream::data};
  const auto is_first = [](const std::vector<Instruction>& step) {
    return static_cast<bool>(launched_first(step, waits_of(step))[step.size() - 2]);
  };
  const Instruction matmul{op::Matmul{}};
  const Instruction waiting_matmul{op::Matmul{}, Stream::main, {}, {0}};
  const Instruction weight_gradient{op::Matmul{}, Stream::gradient};
  CHECK(is_first({gather, matmul}));
  CHECK(!is_first({gather, waiting_matmul}));
  CHECK(!is_first({gather, gather, matmul}));
  CHECK(is_first({gather, gather, waiting_matmul}));
  const Instruction reduction{op::AllReduce{}, Stream::data, {}, {0}};
  CHECK(!is_first({weight_gradient, reduction, matmul}));
  CHECK(is_first({weight_gradient, reduction, weight_gradient}));
  Instruction sometimes = gather;
  sometimes.when = 1;
  CHECK(!is_first({sometimes, matmul}));
  // As when communications run one at a time.
  const std::vector<Instruction> step = {gather, {op::AllReduce{}, Stream::tensor}, matmul};
  CHECK(is_first(step));
  CHECK(!launched_first(step, std::vector<std::vector<int>>{{}, {0}, {}})[1]);
}

}  // namespace
}  // namespace parorch::test
