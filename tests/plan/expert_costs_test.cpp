// What experts, all-to-alls and the variants of attention cost.
#include <doctest/doctest.h>

#include "common/analysis/breakdown.hpp"
#include "common/analysis/cost.hpp"
#include "common/config/resolve.hpp"
#include "common/plan/estimate.hpp"
#include "common/plan/layouts.hpp"
#include "common/plan/predict.hpp"
#include "common/train/step.hpp"

namespace parorch::test {
namespace {

Resolved small_mixtral(const Json& keys) {
  Json all = {{"model", "mixtral-8x7b"}, {"backend", "cuda"}, {"ranks", 8}, {"seq", 2048}};
  all.update(keys);
  Resolved run = resolve_config(all);
  run.model.layers = 2;
  return run;
}

/// Of the operations with that name, on the first rank.
double time_of(const Resolved& run, std::string_view name) {
  Hardware hardware = load_hardware("H100");
  hardware.nccl = {};  // So that times are in proportion to bytes.
  const Program program = build_step(run.config, run.model, 0);
  const std::vector<double> ms = CostModel(hardware, DType::bf16, 8).step_ms(program);
  double sum = 0;
  for (std::size_t i = 0; i < ms.size(); ++i)
    sum += name_of(program.step[i].op) == name ? ms[i] : 0;
  return sum;
}

TEST_CASE("room for the worst routing costs communication, but not the experts' computation") {
  const Resolved even = small_mixtral({{"ep", 8}, {"routing", "balanced"}});
  const Resolved worst = small_mixtral({{"ep", 8}, {"routing", "learned"}});
  CHECK(time_of(worst, "grouped-matmul") ==
        doctest::Approx(time_of(even, "grouped-matmul")).epsilon(0.01));
  CHECK(time_of(worst, "all-to-all") ==
        doctest::Approx(4 * time_of(even, "all-to-all")).epsilon(0.05));
  CHECK(category_of(op::GroupedMatmul{}) == Category::matmul);
}

TEST_CASE("with few tokens, a grouped matmul takes the time to pass its experts' weights") {
  const double ms = time_of(small_mixtral({{"batch", 1}, {"seq", 16}}), "grouped-matmul");
  const double weight_bytes = 2.0 * 2 * 8 * 3 * 4096 * 14336;
  CHECK(ms > 3 * weight_bytes / 2917e6);
  CHECK(ms < 6 * weight_bytes / 2917e6);
}

TEST_CASE("attention costs more with a soft cap, and less with short values") {
  const Hardware hardware = load_hardware("H100");
  const auto computation = [](const op::AttentionShape& shape) {
    return computation_at({{op::AttentionBackward{.shape = shape}}}, 0).value();
  };
  const op::AttentionShape plain{
      .batch = 1, .seq = 4096, .heads = 8, .kv_heads = 8, .head_dim = 256};
  op::AttentionShape other = plain;
  other.soft_cap = 50;
  CostModel costs(hardware, DType::bf16, 1);
  CHECK(costs.computation_ms(computation(other)) ==
        doctest::Approx(3 * costs.computation_ms(computation(plain))));
  other.value_dim = 128;
  CHECK(computation(other).workload.flops ==
        doctest::Approx(0.8 * computation(plain).workload.flops));
}

TEST_CASE("the estimated memory of experts is near the arena") {
  for (const char* routing : {"balanced", "learned"}) {
    const Resolved run =
        small_mixtral({{"routing", routing}, {"micro_batch", 2}, {"batch", 2}, {"ranks", 4}});
    const Hardware hardware = load_hardware("H100");
    Estimator estimator(run.config, run.model, hardware);
    for (const Config& layout : legal_layouts(run.config, run.model, run.given)) {
      const std::int64_t bytes = fullest_memory(layout, run.model).arena_bytes;
      INFO(routing, " ", flags_of(layout_keys(layout)));
      const double ratio = static_cast<double>(estimator.estimate(layout).fullest().arena_bytes) /
                           static_cast<double>(bytes);
      CHECK(ratio < 1 / (1 - kEstimatedMemoryError));
      CHECK(ratio > 0.7);
    }
  }
}

}  // namespace
}  // namespace parorch::test
