// The judgements that no bug in a CPU worker brings about.
#include "orchestrator/verify/comparison.hpp"

#include <doctest/doctest.h>

#include <cmath>

#include "common/protocol/digest.hpp"
#include "orchestrator/verify/layouts.hpp"

namespace parorch::test {
namespace {

/// One rank's step, with a gradient of length 1 that is off by `error`.
GroupOutcome outcome(double error, std::int64_t count = 10, double norm = 1) {
  const protocol::Digest digest{.gradients = {{"ln_f.bias", 0, count, 1, {1, error}}}};
  const Json sent = {{protocol::kDigestsKey, Json::array({digest})}};
  return {.ranks = {{.steps = {{0, 1, 5, norm}}, .figures = Json::parse(sent.dump())}}};
}

bool agrees(const GroupOutcome& group, DType dtype, const Comparison& rounding = {}) {
  return compare_training(outcome(0), group, dtype, rounding).mismatch.empty();
}

TEST_CASE("bf16 gets more room than fp32, and more still where one rank needs it, to a limit") {
  CHECK(agrees(outcome(1e-4), DType::fp32));
  CHECK_FALSE(agrees(outcome(1e-3), DType::fp32));
  CHECK(agrees(outcome(0.05), DType::bf16));
  CHECK_FALSE(agrees(outcome(0.25), DType::bf16, {.max_grad_error = 0.03}));
  CHECK(agrees(outcome(0.25), DType::bf16, {.max_grad_error = 0.2}));
  CHECK_FALSE(agrees(outcome(0.7), DType::bf16, {.max_grad_error = 0.7}));
}

TEST_CASE("a NaN, elements that no rank holds and a miscounted norm are mismatches") {
  CHECK(compare_training(outcome(0), outcome(NAN), DType::bf16).tensor == "ln_f.bias");
  CHECK(compare_training(outcome(0), outcome(0, 9), DType::bf16).tensor == "ln_f.bias");
  CHECK_FALSE(agrees(outcome(0, 10, 1.01), DType::fp32));
}

TEST_CASE("on GPUs a layout runs in fp32 and bf16, with graph and overlap, beside plain fp32") {
  const std::vector<Check> checks = checks_for({{"tp", 2}, {"pp", 2}}, {.gpus = 4});
  REQUIRE(checks.size() == 2);
  CHECK(checks[0].layout.config.dtype == DType::fp32);
  CHECK(checks[1].layout.config.dtype == DType::bf16);
  CHECK((checks[1].layout.config.graph && checks[1].layout.config.overlap));
  CHECK(checks[1].rounded.config.dtype == DType::bf16);
  CHECK(checks[1].alone.id == checks[0].alone.id);
  const Config& alone = checks[1].alone.config;
  CHECK((alone.ranks == 1 && alone.dtype == DType::fp32 && !alone.graph));
  CHECK(alone.global_batch == checks[1].layout.config.global_batch);
  CHECK(checks_for({{"tp", 2}, {"dtype", "bf16"}}, {.gpus = 4}).size() == 1);
  CHECK(checks_for(Json::object(), {.gpus = 8}).size() == 2 * 17);
}

}  // namespace
}  // namespace parorch::test
