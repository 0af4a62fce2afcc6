// Casts and matmuls in fp8 against their CPU twins. A cast's scale may differ by a power of two, so
// it is compared through the matmuls that take it.
#include <doctest/doctest.h>

#include "tests/cuda/twin.hpp"

namespace parorch::test {
namespace {

/// a · bᵀ, of the casts as they are or transposed.
op::Matmul product(Case& c, const op::Quantize& a, bool turn_a, const op::Quantize& b, bool turn_b,
                   double tolerance) {
  const std::int64_t k = turn_a ? a.x.count / a.columns : a.columns;
  const std::int64_t m = a.x.count / k;
  const std::int64_t n = b.x.count / k;
  return {.a = turn_a ? a.transposed : a.out,
          .b = turn_b ? b.transposed : b.out,
          .out = c.checked(c.scratch(m * n), tolerance),
          .m = m,
          .n = n,
          .k = k,
          .transpose_b = true,
          .scales = {a.scale, b.scale}};
}

TEST_CASE("fp8: a linear layer's three matmuls, whether the first scale is guessed well or badly") {
  check_fp8_twins([](Case& c) {
    for (const auto& [m, n, k, size] :
         {std::tuple{512L, 768L, 384L, 0.2F}, {144L, 48L, 208L, 1e3F}, {16L, 16L, 16L, 1e-6F}}) {
      const op::Quantize x = c.cast(c.input(m * k, size), k, DType::e4m3);
      const op::Quantize weight = c.cast(c.input(n * k, 0.03F), k, DType::e4m3);
      const op::Quantize grad = c.cast(c.input(m * n, size), n, DType::e5m2);
      c.emit(x);  // Now with a history.
      op::Matmul forward = product(c, x, false, weight, false, loose(c));
      forward.bias = c.input(n, size);
      forward.addend = c.input(m * n, size);
      c.emit(forward);
      c.emit(product(c, grad, false, weight, true, loose(c)));
      op::Matmul summed = product(c, grad, true, x, true, loose(c));
      c.emit(summed);
      summed.addend = summed.out = c.checked(c.input_fp32(n * k, size * size), loose(c));
      c.emit(summed);
    }
  });
}

TEST_CASE("fp8: an activation and its gradient, cast in the same kernel") {
  check_fp8_twins([](Case& c) {
    constexpr std::int64_t kRows = 400;
    constexpr std::int64_t kColumns = 336;
    // A few values round the other way, by up to a quarter of themselves.
    constexpr double kTolerance = 0.15;
    const auto check = [&](const Tensor& result, DType type) {
      const op::Quantize cast = c.cast(result, result.count / kRows, type);
      c.program.step.end()[-2].paired = true;
      for (const bool turned : {false, true}) {
        const std::int64_t k = turned ? kRows : cast.columns;
        c.emit(
            product(c, cast, turned, c.cast(c.input(32 * k), k, DType::e4m3), false, kTolerance));
      }
    };
    for (const Activation function : {Activation::silu, Activation::clamped_swiglu}) {
      const op::Activate forward{c.input(2 * kRows * kColumns), c.scratch(kRows * kColumns),
                                 kColumns, function};
      c.emit(forward);
      check(forward.out, DType::e4m3);
      c.emit(op::ActivateBackward{c.input(kRows * kColumns), forward.x, kColumns, function});
      check(forward.x, DType::e5m2);
    }
  });
}

TEST_CASE("fp8: a forward matmul beside an update") {
  const auto write = [](Case& c) {
    op::Matmul matmul =
        product(c, c.cast(c.input(1024L * 384), 384, DType::e4m3), false,
                c.cast(c.input(768L * 384, 0.03F), 384, DType::e4m3), false, loose(c));
    matmul.addend = c.input(matmul.out.count);
    constexpr std::int64_t kCount = 50'000;
    const Case::Master master = c.master(kCount);
    c.emit_pair(matmul, op::AdamW{.grad = c.input(kCount),
                                  .schedule = c.constant({1e-3F, 10, 1000}),
                                  .total_squares = c.constant({4}),
                                  .weight = c.checked(master.weight, 1e-6),
                                  .remainder = master.remainder,
                                  .mean = c.constant(std::vector<float>(kCount)),
                                  .square = c.constant(std::vector<float>(kCount)),
                                  .clip = 1});
  };
  check_fp8_twins(write, false);
}

void write_grouped(Case& c, int outputs, int inputs) {
  using Pass = op::GroupedMatmul::Pass;
  constexpr int kExperts = 7;
  constexpr std::int64_t kChoices = 1400;
  constexpr std::int64_t kRoom = 30L * op::kExpertRowMultiple;
  const op::SortTokens sort{c.ids(kChoices, kExperts - 1),
                            c.output_ids(kChoices),
                            c.output_ids(kRoom),
                            c.output_ids(kExperts + 1),
                            c.output_fp32(2L * kExperts),
                            kExperts,
                            kChoices};
  c.emit(sort);
  const op::ExpertRows rows{sort.offsets};
  const op::Quantize x = c.cast(c.input(kRoom * inputs), inputs, DType::e4m3, rows);
  const op::Quantize grad = c.cast(c.input(kRoom * outputs), outputs, DType::e5m2, rows);
  const op::Quantize weights =
      c.cast(c.input(std::int64_t{kExperts} * outputs * inputs, 0.05F), inputs, DType::e4m3);
  const auto result = [&](const op::Quantize& like) {
    return c.checked(c.input(like.x.count), loose(c));
  };
  c.emit(op::GroupedMatmul{Pass::forward,
                           x.out,
                           weights.out,
                           result(grad),
                           rows,
                           outputs,
                           inputs,
                           c.input(std::int64_t{kExperts} * outputs),
                           false,
                           {x.scale, weights.scale}});
  c.emit(op::GroupedMatmul{Pass::input_gradient,
                           grad.out,
                           weights.transposed,
                           result(x),
                           rows,
                           outputs,
                           inputs,
                           {},
                           false,
                           {grad.scale, weights.scale}});
  for (const bool in_fp32 : {false, true}) {
    const Tensor sum =
        in_fp32 ? c.checked(c.input_fp32(weights.x.count), loose(c)) : result(weights);
    c.emit(op::GroupedMatmul{Pass::weight_gradient,
                             grad.transposed,
                             x.transposed,
                             sum,
                             rows,
                             outputs,
                             inputs,
                             {},
                             in_fp32,
                             {grad.scale, x.scale}});
  }
}

TEST_CASE("fp8: the grouped matmuls, on each of their kernels") {
  for (const bool hopper : {false, true}) {
    INFO("Hopper's kernel allowed: ", hopper);
    const auto write = [](Case& c) {
      write_grouped(c, 768, 512);
      write_grouped(c, 336, 208);
      write_grouped(c, 16, 32);
    };
    check_fp8_twins(write, !hopper);
  }
}

}  // namespace
}  // namespace parorch::test
