// ZenFlow's operations against their CPU twins. Lists of columns are compared bit for bit.
#include <doctest/doctest.h>

#include <cmath>

#include "tests/cuda/twin.hpp"

namespace parorch::test {
namespace {

constexpr double kSameBits = 1e-30;
constexpr double kNearlyExact = 2e-6;

/// A real width, and an odd one whose first and last rows are partial.
constexpr std::array<MatrixSlice, 2> kStrips = {{{2048, 0, 2048 * 300}, {77, 31, 77 * 45 + 9}}};

/// Whole numbers below `limit`, scattered and with repeats.
Tensor scattered(Case& c, std::int64_t count, int limit) {
  std::vector<float> values(count);
  for (std::int64_t i = 0; i < count; ++i)
    values[i] = static_cast<float>(random_bits(3, i) % limit);
  return c.constant(std::move(values));
}

TEST_CASE("ZenFlow: scores add up over strips") {
  check_twins([](Case& c) {
    for (const MatrixSlice strip : kStrips) {
      const Tensor scores = c.checked(c.input_fp32(strip.width));
      c.emit(op::ScoreColumns{c.input(strip.count), scores, strip});
    }
  });
}

TEST_CASE("ZenFlow: the same columns are kept, ties included, in a rank's part of the matrix") {
  check_twins([](Case& c) {
    for (const MatrixSlice strip : kStrips) {
      const Tensor scores = scattered(c, 3 * strip.width, 50);
      const Tensor kept = c.checked(c.scratch_fp32(strip.width), kSameBits);
      c.emit(op::SelectColumns{scores, kept, strip.width, strip.width / 2});
      // With slots to spare, and with too few.
      for (const std::int64_t slots : {strip.width / 2, std::int64_t{3}})
        c.emit(op::ListColumns{kept, c.checked(c.scratch_fp32(slots), kSameBits)});
    }
  });
}

void write_updates(Case& c, MatrixSlice strip, bool fp32_gradients) {
  const std::int64_t slots = strip.width / 2 + 9;
  const Tensor kept = scattered(c, strip.width, 2);
  const Tensor updates = c.checked(scattered(c, strip.width, 9), kSameBits);
  op::KeptAdamW update{
      .columns = c.scratch_fp32(slots),
      .state = c.checked(c.input_fp32(3 * strip.rows() * slots, 0.02F), kNearlyExact),
      .weight = c.checked(c.input(strip.count)),
      .strip = strip};
  for (float& value : c.operands[c.operands.size() - 2].values) value = std::abs(value);
  c.emit(op::ListColumns{kept, update.columns});
  op::KeptAdamW placing = update;
  placing.weight = c.checked(c.input(strip.count));

  update.schedule = c.constant({1e-3F, 0, 0});
  update.corrections = c.checked(c.constant(std::vector<float>(2 * strip.width)), kNearlyExact);
  update.weight_decay = 0.1F;
  update.clip = 1.5F;
  const Tensor sum = c.checked(c.input(strip.count, 0.01F));
  const Tensor fp32_sum = c.checked(c.input_fp32(strip.count, 0.01F));
  for (int step = 1; step <= 2; ++step) {
    update.grad = fp32_gradients ? c.input_fp32(strip.count, 0.01F) : c.input(strip.count, 0.01F);
    if (step == 2) update.total_squares = c.constant({16});
    c.emit(op::CountUpdates{kept, updates, update.corrections});
    c.emit(update);
    c.emit(op::Accumulate{update.grad, update.total_squares, fp32_sum, update.clip});
  }
  c.emit(op::Accumulate{update.grad, update.total_squares, sum, update.clip});
  c.emit(op::CountUpdates{kept, updates, update.corrections, false});
  c.emit(placing);
}

TEST_CASE("ZenFlow: kept columns get AdamW by their own counts, and gradients add up") {
  check_twins([](Case& c) {
    for (const MatrixSlice strip : kStrips) {
      for (const bool fp32_gradients : {false, true}) write_updates(c, strip, fp32_gradients);
    }
  });
}

}  // namespace
}  // namespace parorch::test
