// What plan makes of cp, shard_ranks, partial recompute and zero-bubble.
#include <doctest/doctest.h>

#include <set>

#include "common/config/resolve.hpp"
#include "common/plan/estimate.hpp"
#include "common/plan/fit.hpp"
#include "common/plan/layouts.hpp"
#include "common/plan/search.hpp"
#include "common/train/step.hpp"
#include "tests/support/harness.hpp"

namespace parorch::test {
namespace {

/// llama3-8b in bf16, cut to so many layers.
Resolved short_llama(int layers, const std::string& members) {
  Resolved run = resolve_defaults(
      Json::parse(R"({"model": "llama3-8b", "backend": "cuda", )" + members + "}"));
  run.model.layers = layers;
  return run;
}

Json values_offered(const char* key, const std::string& members) {
  const Resolved run = short_llama(4, members);
  std::set<Json> values;
  for (const Config& layout : legal_layouts(run.config, run.model, run.given))
    values.insert(find_key(key)->codec.write(layout));
  return values;
}

TEST_CASE("plan offers cp for long sequences or a small batch, and hybrid sharding across nodes") {
  CHECK(values_offered("cp", R"("ranks": 8, "seq": 4096)") == Json::array({1}));
  CHECK(values_offered("cp", R"("ranks": 8, "seq": 16384)") == Json{1, 2, 4});
  CHECK(values_offered("cp", R"("ranks": 8, "seq": 512, "global_batch": 4)") == Json{1, 2});
  CHECK(values_offered("cp", R"("ranks": 8, "seq": 512, "cp": 8)") == Json::array({8}));
  const Json only_all = Json::array({nullptr});
  CHECK(values_offered("shard_ranks", R"("ranks": 8)") == only_all);
  CHECK(values_offered("shard_ranks", R"("ranks": 16, "nodes": 2, "tp": 2)") == Json{nullptr, 4});
  CHECK(values_offered("shard_ranks", R"("ranks": 16, "nodes": 2, "shard_ranks": "all")") ==
        only_all);
  CHECK(values_offered("strategy", R"("ranks": 8, "shard_ranks": 2)") ==
        Json{"zero1", "zero2", "zero3"});
  CHECK(values_offered("recompute", R"("ranks": 1)") == Json{"full", "none", "selective"});
  CHECK(values_offered("recompute", R"("ranks": 1, "recompute_layers": 2)") ==
        Json::array({"full"}));
  CHECK(values_offered("pipeline_schedule", R"("ranks": 2)") == Json{"1f1b", "zero-bubble"});
}

TEST_CASE("plan recomputes the fewest layers that fit") {
  const Hardware hardware = load_hardware("H100");
  for (const int pp : {1, 2}) {
    Resolved run = short_llama(8 * pp, R"("seq": 16384, "micro_batch": 1, "global_batch": 2,
        "tp": 1, "cp": 1, "virtual_stages": 1, "ranks": )" +
                                           std::to_string(pp) + R"(, "pp": )" + std::to_string(pp));
    Config wanted = run.config;
    wanted.recompute = Recompute::full;
    wanted.recompute_layers = 5;
    run.config.memory_limit_bytes = predict(wanted, run.model, hardware).device_bytes + 500'000'000;
    const auto plan = rank_layouts(legal_layouts(run.config, run.model, run.given), run.model,
                                   hardware, 1'000'000, 1);
    const auto partial = std::ranges::find_if(plan, [](const PlannedLayout& layout) {
      return layout.config.recompute_layers.has_value();
    });
    REQUIRE(partial != plan.end());
    CHECK(partial->prediction.fits);
    CHECK(partial->config.recompute_layers == 5);
    for (auto faster = plan.begin(); faster != partial; ++faster)
      CHECK(faster->config.recompute != Recompute::full);
    Config fewer = partial->config;
    fewer.recompute_layers = 4;
    CHECK(!predict(fewer, run.model, hardware).fits);
  }
}

TEST_CASE("on a slow network, ZeRO-3 inside each node beats ZeRO-3 across them") {
  Hardware hardware = load_hardware("H100");
  for (Wire& wire : hardware.between_nodes) wire.gb_per_s = 1;
  const Resolved run = short_llama(4, R"("ranks": 32, "nodes": 4, "strategy": "zero3", "tp": 1,
      "pp": 1, "micro_batch": 1, "recompute": "none")");
  const auto plan = rank_layouts(legal_layouts(run.config, run.model, run.given), run.model,
                                 hardware, 1'000'000, 1);
  REQUIRE(plan.size() == 2);
  CHECK(plan[0].config.shard_ranks == 8);
  CHECK(plan[0].prediction.time.step_ms < plan[1].prediction.time.step_ms / 2);
  CHECK(plan[0].prediction.device_bytes > plan[1].prediction.device_bytes);
}

TEST_CASE("at long sequences the estimate is near the arena and the simulated time") {
  const Hardware hardware = load_hardware("H100");
  const Resolved run = short_llama(4, R"("ranks": 4, "seq": 65536, "global_batch": 2, "pp": 1,
      "strategy": "zero1")");
  Estimator estimator(run.config, run.model, hardware);
  for (const Config& layout : legal_layouts(run.config, run.model, run.given)) {
    const Prediction prediction = predict(layout, run.model, hardware);
    INFO(flags_of(layout_keys(layout)));
    const Estimate estimate = estimator.estimate(layout);
    const double ratio = static_cast<double>(estimate.fullest().arena_bytes) /
                         static_cast<double>(prediction.stages[0].arena_bytes);
    CHECK(ratio < 1 / (1 - kEstimatedMemoryError));
    CHECK(ratio > 0.7);
    CHECK(estimate.time.total() == doctest::Approx(prediction.time.step_ms).epsilon(0.15));
  }
}

TEST_CASE("the advice for a layout that does not fit names cp, and undoes hybrid sharding") {
  const auto advice = [](const std::string& members) {
    const Resolved run = short_llama(4, members);
    const std::int64_t bytes = fullest_memory(run.config, run.model).arena_bytes;
    return fitting_advice(run.config, run.model,
                          [&](const Config& /*layout*/, int /*groups*/) { return bytes * 9 / 10; });
  };
  CHECK(says(advice(R"("ranks": 4, "batch": 1, "strategy": "zero3", "shard_ranks": 2)"),
             "--shard-ranks all"));
  CHECK(says(advice(R"("ranks": 2, "batch": 1, "seq": 131072, "strategy": "zero3",
                       "recompute": "full")"),
             "--cp 2"));
}

/// A layer's matmuls take 1 ms each, so forward, input gradients and weight gradients cost alike.
double bubble_of_equal_costs(const char* schedule, int stages, int microbatches) {
  Resolved run = resolve_config({{"model", "tiny"},
                                 {"pp", stages},
                                 {"pipeline_schedule", schedule},
                                 {"global_batch", microbatches},
                                 {"micro_batch", 1}});
  run.model.vocab = 1;
  // 1F1B already sends ahead of one layer's weight gradients, which is much of a thin stage.
  run.model.layers = 4 * stages;
  Simulator simulator;
  for (int stage = 0; stage < stages; ++stage) {
    const Program program = build_step(run.config, run.model, stage);
    std::vector<double> ms;
    for (const Instruction& instruction : program.step) {
      const bool counts =
          std::holds_alternative<op::Matmul>(instruction.op) && instruction.label.layer >= 0;
      ms.push_back(counts ? 1 : 0);
    }
    simulator.add_stage(program, ms);
  }
  return simulator.run().bubble_ms;
}

TEST_CASE("with equal costs, zero-bubble has at most 40% of 1F1B's bubble") {
  for (const int stages : {2, 4, 8}) {
    for (const int microbatches : {stages, 2 * stages + 1, 4 * stages}) {
      INFO(stages, " stages, ", microbatches, " microbatches");
      const double plain_ms = bubble_of_equal_costs("1f1b", stages, microbatches);
      REQUIRE(plain_ms > 0);
      CHECK(bubble_of_equal_costs("zero-bubble", stages, microbatches) <= 0.4 * plain_ms);
    }
  }
}

TEST_CASE("plan lays 131,072 tokens of llama3-8b over 8 GPUs") {
  const Json plan = parorch_cli(words_of("plan --json --model llama3-8b --seq 131072 --ranks 8 "
                                         "--global-batch 1 --pp 1 --hardware H100"))
                        .json();
  CHECK(plan[0]["fits"] == true);
  CHECK(std::ranges::any_of(plan, [](const Json& layout) {
    return layout["config"]["cp"] == 8 && layout["fits"] == true;
  }));
}

}  // namespace
}  // namespace parorch::test
