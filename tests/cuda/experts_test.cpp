// The operations of a mixture of experts against their CPU twins.
#include <doctest/doctest.h>

#include "tests/cuda/twin.hpp"

namespace parorch::test {
namespace {

TEST_CASE("routing and its gradient") {
  check_twins([](Case& c) {
    constexpr std::int64_t kTokens = 203;
    for (const op::RouterRule rule : {op::RouterRule{128, 8, 1, 1, false, true},
                                      {256, 8, 8, 4, true, true, 2.5F},
                                      {60, 4},
                                      {1, 1, 1, 1, true}}) {
      for (const int first_choice : {-1, 0}) {
        const op::Route route{c.input(rule.experts),
                              rule.groups > 1 ? c.input_fp32(rule.experts, 0.1F) : Tensor{},
                              c.checked(c.input_fp32(kTokens * rule.experts)),
                              c.output_ids(kTokens * rule.top_k),
                              c.output_fp32(kTokens * rule.top_k),
                              rule,
                              first_choice};
        c.emit(route);
        c.emit(op::RouteBackward{route.logits, route.choices, c.input_fp32(route.gates.count),
                                 first_choice < 0 ? c.input_fp32(rule.experts) : Tensor{},
                                 c.output(route.logits.count), rule, 0.1F});
      }
    }
  });
}

TEST_CASE("sorting tokens into the messages of several ranks, with dropping") {
  check_twins([](Case& c) {
    constexpr std::int64_t kChoices = 40001;
    c.emit(op::SortTokens{c.ids(kChoices, 64),
                          c.output_ids(kChoices),
                          c.output_ids(64L * 520),
                          {},
                          c.output_fp32(128),
                          16,
                          520});
  });
}

struct ExpertSizes {
  std::int64_t tokens;
  int top_k, experts, outputs, inputs;
};

/// The first experts get many rows, and the last none.
void write_experts(Case& c, const ExpertSizes& size) {
  using Pass = op::GroupedMatmul::Pass;
  const std::int64_t choices = size.tokens * size.top_k;
  const std::int64_t room = round_up(choices, op::kExpertRowMultiple) +
                            std::int64_t{size.experts} * op::kExpertRowMultiple;
  const op::SortTokens sort{c.ids(choices, size.experts - 1),
                            c.output_ids(choices),
                            c.output_ids(room),
                            c.output_ids(size.experts + 1),
                            c.output_fp32(2L * size.experts),
                            size.experts,
                            static_cast<int>(choices / 10)};
  c.emit(sort);
  const op::ExpertRows rows{sort.offsets};
  const Tensor gates = c.input_fp32(choices);
  const auto result = [&](std::int64_t count) { return c.checked(c.input(count), 2 * loose(c)); };
  const Tensor x = result(room * size.inputs);
  c.emit(op::Permute{
      c.input(size.tokens * size.inputs), sort.slots, {}, x, size.inputs, rows, sort.row_experts});
  const Tensor grad = result(room * size.outputs);
  c.emit(op::Permute{c.input(size.tokens * size.outputs), sort.slots, gates, grad, size.outputs,
                     rows, sort.row_experts, c.input(grad.count), c.output_fp32(choices)});

  const Tensor weights = c.input(std::int64_t{size.experts} * size.outputs * size.inputs, 0.05F);
  const Tensor bias = c.input(std::int64_t{size.experts} * size.outputs);
  const Tensor out = result(grad.count);
  c.emit(op::GroupedMatmul{Pass::forward, x, weights, out, rows, size.outputs, size.inputs, bias});
  c.emit(op::GroupedMatmul{Pass::input_gradient, grad, weights, result(x.count), rows, size.outputs,
                           size.inputs});
  const op::SumSquares norm{result(weights.count),
                            c.scratch_fp32(ceil_div(weights.count, op::kSquaresChunk)),
                            {0, weights.count}};
  c.emit_pair(
      op::GroupedMatmul{Pass::weight_gradient, grad, x, norm.grad, rows, size.outputs, size.inputs},
      norm);
  c.emit(op::Sum{norm.squares, c.checked(c.scratch_fp32(1), 1e-3)});
  c.emit(op::GroupedMatmul{Pass::weight_gradient,
                           grad,
                           x,
                           c.checked(c.input_fp32(weights.count), loose(c)),
                           rows,
                           size.outputs,
                           size.inputs,
                           {},
                           true});
  c.emit(op::GroupedColumnSum{grad, result(bias.count), rows, true});
  if (size.outputs % 2 == 0) {
    const Tensor projected = result(grad.count);
    c.emit_pair(
        op::GroupedMatmul{Pass::forward, x, weights, projected, rows, size.outputs, size.inputs},
        op::Activate{projected, result(grad.count / 2), size.outputs / 2, Activation::silu, true,
                     rows});
  }
  const Tensor unstored = c.scratch(x.count);
  c.emit_pair(op::GroupedMatmul{Pass::input_gradient, grad, weights, unstored, rows, size.outputs,
                                size.inputs},
              op::ActivateBackward{unstored, result(2 * x.count), size.inputs, Activation::silu,
                                   true, rows});
  c.emit(op::Unpermute{out, sort.slots, gates, c.input(size.tokens * size.outputs),
                       result(size.tokens * size.outputs), size.outputs});
}

TEST_CASE("permuting tokens and the grouped matmuls, on each of their kernels") {
  for (const bool hopper : {false, true}) {
    for (const ExpertSizes size : {ExpertSizes{1500, 4, 24, 1536, 512},
                                   {700, 2, 7, 336, 360},
                                   {33, 2, 5, 24, 32},
                                   {50, 3, 6, 21, 12}}) {
      INFO(size.outputs, " x ", size.inputs, ", Hopper's kernel allowed: ", hopper);
      check_twins([&](Case& c) { write_experts(c, size); }, !hopper);
    }
  }
}

}  // namespace
}  // namespace parorch::test
