// The simulator and the cost model against what can be worked out by hand.
#include <doctest/doctest.h>

#include <nlohmann/json.hpp>

#include "common/config/resolve.hpp"
#include "common/model/inventory.hpp"
#include "common/plan/estimate.hpp"
#include "common/plan/layouts.hpp"
#include "common/plan/search.hpp"
#include "common/train/step.hpp"
#include "orchestrator/plan/calibration.hpp"
#include "tests/support/harness.hpp"

namespace parorch::test {
namespace {

/// The tiny model's 8 layers take 1 ms each forward and 2 ms backward, and nothing else any time.
SimulatedStep ideal_pipeline(int stages, int chunks, int microbatches) {
  Resolved run = resolve_config({{"model", "tiny"},
                                 {"pp", stages},
                                 {"virtual_stages", chunks},
                                 {"global_batch", microbatches},
                                 {"micro_batch", 1}});
  run.model.vocab = 1;
  Simulator simulator;
  for (int stage = 0; stage < stages; ++stage) {
    const Program program = build_step(run.config, run.model, stage);
    std::vector<double> ms;
    for (const Instruction& instruction : program.step) {
      const std::string_view name = name_of(instruction.op);
      ms.push_back(name == "attention" ? 1 : name == "attention-backward" ? 2 : 0);
    }
    simulator.add_stage(program, ms);
  }
  return simulator.run();
}

/// Computation takes no time to speak of, and every wire carries a byte a millisecond.
Hardware slow_wires() {
  Hardware hardware{.devices_per_node = 8,
                    .memory_bytes = 1'000'000'000,
                    .bf16_tflops = 1e6,
                    .fp32_tflops = 1e6,
                    .memory_gb_per_s = 1e9};
  hardware.inside_node.fill({.gb_per_s = 1e-6});
  return hardware;
}

TEST_CASE("1F1B and its interleaved form have the textbook bubble") {
  for (const auto& [stages, chunks] : {std::pair(2, 1), {4, 1}, {8, 1}, {2, 2}, {2, 4}, {4, 2}}) {
    for (const int rounds : {1, 2, 5}) {
      const int microbatches = rounds * stages;
      const double microbatch_ms = 3.0 * 8 / stages;
      const double bubble_ms = (stages - 1) * microbatch_ms / chunks;
      const SimulatedStep step = ideal_pipeline(stages, chunks, microbatches);
      const std::string name = Json{stages, chunks, microbatches}.dump();
      INFO(name);
      // The textbook's sends never wait. Ours wait for their receives, and where a stage has
      // several chunks and two neighbours, that holds up the message behind one by a forward pass.
      const double held_up_ms = chunks > 1 && stages > 2 && rounds > 1 ? 1 : 0;
      CHECK(step.bubble_ms == doctest::Approx(bubble_ms + held_up_ms));
      CHECK(step.step_ms == doctest::Approx(microbatches * microbatch_ms + step.bubble_ms));
    }
  }
}

TEST_CASE("data parallelism sends a ring's traffic: twice the model, and ZeRO-3 three times") {
  for (const int ranks : {2, 4, 8}) {
    for (const auto& [strategy, passes] :
         {std::pair("zero0", 2), {"zero1", 2}, {"zero2", 2}, {"zero3", 3}}) {
      Resolved run = resolve_config({{"model", "tiny"}, {"ranks", ranks}, {"strategy", strategy}});
      // ZeRO-3 keeps the blocks at the turn from forward to backward, so that must be a small part.
      run.model.layers = 400;
      const double bytes = 4.0 * static_cast<double>(parameter_count(run.model));
      const SimulatedStep step = predict(run.config, run.model, slow_wires()).time;
      CHECK(step.step_ms == doctest::Approx(passes * bytes * (ranks - 1) / ranks).epsilon(0.015));
      CHECK(step.exposed_communication_ms == doctest::Approx(step.step_ms));
    }
  }
}

TEST_CASE("overlap hides communication, but for what it takes from computation") {
  Hardware hardware = load_hardware("A100");
  hardware.overlap_gain_us = 0;
  Resolved run = resolve_config(
      {{"model", "1.3B"}, {"ranks", 4}, {"backend", "cuda"}, {"batch", 16}, {"strategy", "zero3"}});
  const auto time = [&](bool overlap, double contention) {
    run.config.overlap = overlap;
    hardware.contention = contention;
    return predict(run.config, run.model, hardware).time;
  };
  const SimulatedStep blocking = time(false, 0);
  CHECK(time(true, 0).exposed_communication_ms < blocking.exposed_communication_ms / 5);
  CHECK(time(true, 1).step_ms == doctest::Approx(blocking.step_ms).epsilon(0.01));
  for (const SimulatedStep& step : {time(true, 0), time(true, 0.3)}) {
    CHECK(step.step_ms - step.exposed_communication_ms ==
          doctest::Approx(blocking.step_ms - blocking.exposed_communication_ms));
  }
}

TEST_CASE("calibration finds the machine behind its timings again, and its file keeps it") {
  Hardware truth = load_hardware("A100");
  truth.matrix_efficiency = 0.5;
  truth.nccl = {};
  const Resolved run = resolve_config({{"model", "1.3B"},
                                       {"ranks", 4},
                                       {"backend", "cuda"},
                                       {"strategy", "zero3"},
                                       {"overlap", false}});
  std::vector<TimedStep> ranks = {{build_step(run.config, run.model, 0)}};
  ranks[0].ms = CostModel(truth, DType::bf16, 4).step_ms(ranks[0].program);
  const Wire wire = fit_wire(ranks, Exchange::all_gather, 0);
  CHECK(wire.latency_us == doctest::Approx(5.5));
  CHECK(wire.gb_per_s == doctest::Approx(240));

  Hardware fitted = load_hardware("A100");
  add_timings(fitted, ranks[0]);
  fit_rates(fitted);
  const TempDir dir;
  write_text(dir / "fitted.json", hardware_text(fitted));
  const Resolved other = resolve_config({{"model", "6.7B"}, {"backend", "cuda"}, {"batch", 7}});
  CHECK(predict(other.config, other.model, load_hardware(dir / "fitted.json")).time.step_ms ==
        doctest::Approx(predict(other.config, other.model, truth).time.step_ms).epsilon(0.01));
}

TEST_CASE("a probe counts the adapters that a node's ranks share") {
  CHECK(shared_adapters({5, 24}, {5, 22}, 8) == 0);
  CHECK(shared_adapters({5, 24}, {5, 11.5}, 8) == 4);
  CHECK(shared_adapters({5, 12}, {5, 1.1}, 8) == 1);
}

TEST_CASE("NCCL's memory grows with NVLS and with the peers of an all-to-all over NVLink") {
  const auto gb = [](const char* card, int ep) {
    const Config config{.ep = ep, .ranks = 8};
    return static_cast<double>(nccl_bytes(config, load_hardware(card), 1)) / 1e9;
  };
  CHECK(gb("A40", 8) == doctest::Approx(0.4));
  CHECK(gb("A100", 1) == doctest::Approx(0.4));
  CHECK(gb("H100", 1) == doctest::Approx(0.4 + 0.268).epsilon(0.01));
  // NCCL's issue 1685 reports 3.28 GB for a first all-to-all among 8 H100s.
  CHECK(gb("H100", 8) == doctest::Approx(3.28).epsilon(0.1));
}

TEST_CASE("fp8 is planned faster than bf16, alike by the estimate and the simulator") {
  const Hardware hardware = load_hardware("H100");
  const auto ms = [&](const char* dtype, bool estimated) {
    const Resolved run = resolve_config({{"model", "bench/models/llama3-8b-8-layers.json"},
                                         {"backend", "cuda"},
                                         {"dtype", dtype},
                                         {"ranks", 1},
                                         {"batch", 2},
                                         {"seq", 8192}});
    return estimated ? Estimator(run.config, run.model, hardware).estimate(run.config).time.total()
                     : predict(run.config, run.model, hardware).time.step_ms;
  };
  for (const bool estimated : {false, true})
    CHECK(ms("fp8", estimated) / ms("bf16", estimated) == doctest::Approx(0.76).epsilon(0.04));
}

TEST_CASE("a search that leaves most layouts out has the winner of one that takes all") {
  for (const char* name : {"A40", "H200"}) {
    const Json keys = {{"model", "2.7B"}, {"ranks", 4}, {"backend", "cuda"}, {"batch", 2}};
    const Resolved run = resolve_config(keys);
    const std::vector<Config> layouts = legal_layouts(run.config, run.model, keys);
    const auto all = rank_layouts(layouts, run.model, load_hardware(name), 1'000'000'000, 2);
    const auto some = rank_layouts(layouts, run.model, load_hardware(name), 200'000, 1);
    REQUIRE(std::ranges::count_if(all, [](const PlannedLayout& layout) {
              return !layout.config.recompute_layers;
            }) == std::ssize(layouts));
    CHECK(some.size() < all.size() / 3);
    CHECK(layout_keys(some.front().config) == layout_keys(all.front().config));
  }
}

TEST_CASE("stages that ran alone get 1F1B's bubble") {
  for (const int stages : {2, 3, 8}) {
    for (const int microbatches : {1, 4, 33}) {
      CHECK(pipeline_ms(std::vector<double>(stages, 3.0 * microbatches), microbatches) ==
            doctest::Approx(3.0 * (microbatches + stages - 1)));
    }
  }
  // The slower last stage works without a pause between the first one's two ends.
  CHECK(pipeline_ms(std::vector<double>{12, 24}, 4) == doctest::Approx(1 + 24 + 2));
}

}  // namespace
}  // namespace parorch::test
