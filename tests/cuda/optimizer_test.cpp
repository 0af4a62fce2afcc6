// AdamW against its CPU twin. The bf16 path must keep fp32's precision in masters and moments.
#include <doctest/doctest.h>

#include <cmath>

#include "tests/cuda/twin.hpp"

namespace parorch::test {
namespace {

constexpr double kExact = 1e-6;

Tensor schedule_at(Case& c, int step) {
  const auto correction = [&](double beta) {
    return static_cast<float>(1 / (1 - std::pow(beta, step)));
  };
  return c.constant({1e-3F, correction(op::AdamW::kBeta1), correction(op::AdamW::kBeta2)});
}

/// A fresh optimizer state for `count` weights, all of it compared.
op::AdamW fresh_state(Case& c, std::int64_t count) {
  const Case::Master master = c.master(count);
  return {.weight = c.checked(master.weight, kExact),
          .remainder = master.remainder,
          .mean = c.checked(c.constant(std::vector<float>(count)), kExact),
          .square = c.checked(c.constant(std::vector<float>(count)), kExact),
          .weight_decay = 0.1F};
}

void write_updates(Case& c, std::int64_t count, float clip, bool fp32_gradients) {
  op::AdamW update = fresh_state(c, count);
  update.decayed = {count / 5, count - 3};
  update.counted = {count / 3, count - 1};
  update.clip = clip;
  const std::int64_t chunks = ceil_div(count, op::kSquaresChunk);
  for (int step = 1; step <= 3; ++step) {
    update.grad = fp32_gradients ? c.input_fp32(count, 0.01F) : c.input(count, 0.01F);
    update.schedule = schedule_at(c, step);
    if (clip > 0) {
      c.emit(op::SumSquares{update.grad, c.output_fp32(chunks), update.counted});
      update.total_squares = c.constant({static_cast<float>(step * step)});
    } else {
      update.squares = c.output_fp32(chunks);
    }
    c.emit(update);
  }
}

TEST_CASE("AdamW's masters and moments are within 1e-6, clipped or not") {
  check_twins([](Case& c) {
    for (const std::int64_t count : {768 * 768 + 64, 10007}) {
      for (const float clip : {0.0F, 1.5F}) {
        write_updates(c, count, clip, false);
        write_updates(c, count, clip, true);
      }
    }
  });
}

/// Small whole numbers, whose products and sums bf16 holds exactly.
Tensor exact_input(Case& c, std::int64_t count) {
  const Tensor tensor = c.input(count, 0.4F);
  for (float& value : c.operands.back().values) value = std::round(value);
  return tensor;
}

TEST_CASE("AdamW paired with the weight gradient's matmul is as exact") {
  const auto write = [](Case& c) {
    // Several tiles for each multiprocessor, a narrow last band, and a shape that is not fused.
    for (const auto& [m, n, k] :
         {std::tuple{2560L, 2304L, 448L}, {256L, 256L, 64L}, {96L, 40L, 24L}}) {
      op::AdamW update = fresh_state(c, m * n);
      update.grad = c.checked(c.scratch(m * n), kExact);
      update.decayed = update.counted = {0, m * n};
      for (int step = 1; step <= 2; ++step) {
        update.schedule = schedule_at(c, step);
        update.squares = c.scratch_fp32(ceil_div(m * n, op::kSquaresChunk));
        const Tensor addend = step > 1 ? update.grad : Tensor{};
        c.emit_pair(op::Matmul{exact_input(c, k * m),
                               exact_input(c, k * n),
                               {},
                               addend,
                               update.grad,
                               {},
                               m,
                               n,
                               k,
                               true},
                    update);
        c.emit(op::Sum{update.squares, c.output_fp32(1)});
      }
    }
  };
  check_twins(write, false);
}

TEST_CASE("an update of other weights beside a forward matmul is as exact, and only if it is due") {
  const auto write = [](Case& c) {
    for (const auto& [m, n, k, count] : {std::tuple{2560L, 4352L, 64L, 3'000'008L},
                                         {256L, 256L, 64L, 1024L},
                                         {96L, 40L, 24L, 77L}}) {
      op::AdamW update = fresh_state(c, count);
      update.grad = c.input(count, 0.01F);
      update.decayed = {count / 5, count - 3};
      update.total_squares = c.constant({9});
      update.clip = 1;
      for (const Tensor& schedule : {schedule_at(c, 1), c.constant({0, 0, 0})}) {
        update.schedule = schedule;
        c.emit_pair(op::Matmul{c.input(m * k),
                               c.input(n * k, 0.1F),
                               c.input(n),
                               c.input(m * n),
                               c.checked(c.scratch(m * n), loose(c)),
                               {},
                               m,
                               n,
                               k,
                               false,
                               true},
                    update);
      }
    }
  };
  check_twins(write, false);
}

TEST_CASE("initial weights are the CPU's, bit for bit") {
  check_twins([](Case& c) {
    const Case::Master master = c.master(100003);
    c.emit(op::Initialize{
        c.checked(master.weight, 1e-30), master.remainder, {2048, 7, 512, 512, 99}, 42, 0, 0.02F});
  });
}

}  // namespace
}  // namespace parorch::test
