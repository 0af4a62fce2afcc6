#include <doctest/doctest.h>

#include <map>
#include <numeric>

#include "common/model/load.hpp"
#include "common/program/memory_plan.hpp"
#include "tests/program/layouts.hpp"

namespace parorch::test {
namespace {

constexpr double kParameters = 1'312'577'536;  // Of the 1.3B preset with 512 positions.

double kept_bytes(const Program& program, MemoryKind kind) {
  double bytes = 0;
  for (const Buffer& buffer : program.buffers) {
    if (buffer.persistent && buffer.kind == kind) bytes += static_cast<double>(buffer.bytes);
  }
  return bytes;
}

double planned_bytes(const Layout& layout, MemoryKind kind, int rank = 0) {
  const MemoryPlan plan = plan_memory(build_step(layout.config, layout.model, rank));
  return static_cast<double>(plan.kind_bytes[static_cast<std::size_t>(kind)]);
}

TEST_CASE("each ZeRO stage divides one more kind of state among the ranks") {
  int stage = 0;
  for (const Strategy strategy :
       {Strategy::zero0, Strategy::zero1, Strategy::zero2, Strategy::zero3}) {
    CAPTURE(stage);
    const Layout layout = large_layout(strategy, 4);
    const auto share = [&](double bytes_each, int from_stage) {
      return doctest::Approx(kParameters * bytes_each / (stage >= from_stage ? 4 : 1))
          .epsilon(0.02);
    };
    for (const Program& program : layout.programs()) {
      CHECK(kept_bytes(program, MemoryKind::optimizer_states) == share(10, 1));
      CHECK(kept_bytes(program, MemoryKind::gradients) == share(2, 2));
      CHECK(kept_bytes(program, MemoryKind::weights) == share(2, 3));
    }
    CHECK(planned_bytes(layout, MemoryKind::buffers) < 1.5e9);
    ++stage;
  }
}

TEST_CASE("recompute, sequence parallelism and later stages keep fewer activations") {
  Layout layout = large_layout(Strategy::megatron, 1, 4);
  const double plain = planned_bytes(layout, MemoryKind::activations);
  layout.config.sequence_parallel = true;
  CHECK(planned_bytes(layout, MemoryKind::activations) < 0.65 * plain);
  layout.config.sequence_parallel = false;
  layout.config.recompute = Recompute::full;
  CHECK(planned_bytes(layout, MemoryKind::activations) < 0.3 * plain);

  layout = large_layout(Strategy::megatron, 1, 1, 4);
  const double four_microbatches = planned_bytes(layout, MemoryKind::activations);
  CHECK(planned_bytes(layout, MemoryKind::activations, 3) < 0.4 * four_microbatches);
  layout.config.global_batch *= 4;
  CHECK(planned_bytes(layout, MemoryKind::activations) < 1.1 * four_microbatches);
}

/// In bf16, with one sample a microbatch.
Layout llama_layout(int seq, int pp = 1, int microbatches = 1) {
  Layout layout = large_layout(Strategy::zero0, 1, 1, pp);
  layout.model = load_model("llama3-8b");
  layout.config.seq = layout.model.positions = seq;
  layout.config.micro_batch = 1;
  layout.config.global_batch = microbatches;
  return layout;
}

TEST_CASE("activations fall in proportion to cp, within 10%") {
  for (const Recompute recompute : {Recompute::none, Recompute::selective}) {
    Layout layout = llama_layout(131072);
    layout.config.recompute = recompute;
    const double whole = planned_bytes(layout, MemoryKind::activations);
    for (const int cp : {2, 8, 16}) {
      layout.config.cp = layout.config.ranks = cp;
      CAPTURE(cp);
      CHECK(planned_bytes(layout, MemoryKind::activations, cp / 2) * cp ==
            doctest::Approx(whole).epsilon(0.1));
    }
  }
}

TEST_CASE("selective recompute saves a quarter of llama3-8b's activations, and each layer a part") {
  Layout layout = llama_layout(8192);
  const auto activations = [&](Recompute recompute, std::optional<int> layers = {}) {
    layout.config.recompute = recompute;
    layout.config.recompute_layers = layers;
    return planned_bytes(layout, MemoryKind::activations);
  };
  const double none = activations(Recompute::none);
  const double full = activations(Recompute::full);
  CHECK(activations(Recompute::selective) <= 0.75 * none);
  CHECK(activations(Recompute::full, 0) == none);
  CHECK(activations(Recompute::full, 16) == doctest::Approx((none + full) / 2).epsilon(0.05));
  CHECK(activations(Recompute::full, 99) == full);
}

TEST_CASE("zero-bubble's fullest stage has the memory of 1F1B's") {
  for (const Recompute recompute : {Recompute::none, Recompute::selective, Recompute::full}) {
    Layout layout = llama_layout(4096, 4, 9);
    layout.config.recompute = recompute;
    layout.config.recompute_layers = 4;
    const auto fullest = [&](PipelineSchedule schedule) {
      layout.config.pipeline_schedule = schedule;
      std::int64_t bytes = 0;
      for (const Program& program : layout.programs())
        bytes = std::max(bytes, plan_memory(program).arena_bytes);
      return static_cast<double>(bytes);
    };
    CAPTURE(static_cast<int>(recompute));
    CHECK(fullest(PipelineSchedule::zero_bubble) <= 1.01 * fullest(PipelineSchedule::one_f_one_b));
  }
}

TEST_CASE("ZeRO shards over the context-parallel ranks too, or over only shard_ranks") {
  Layout layout = with_context(large_layout(Strategy::zero3, 4), 2);
  const auto state_bytes = [&] {
    return kept_bytes(build_step(layout.config, layout.model, 5), MemoryKind::optimizer_states);
  };
  CHECK(state_bytes() == doctest::Approx(10 * kParameters / 8).epsilon(0.02));
  layout.config.shard_ranks = 2;
  CHECK(state_bytes() == doctest::Approx(10 * kParameters / 2).epsilon(0.02));
}

TEST_CASE("the kinds add up to the arena, and little of it is gaps") {
  for (const Layout& layout :
       {large_layout(Strategy::zero0, 1), large_layout(Strategy::megatron, 1, 2, 2)}) {
    const MemoryPlan plan = plan_memory(build_step(layout.config, layout.model, 0));
    CHECK(std::reduce(plan.kind_bytes.begin(), plan.kind_bytes.end()) == plan.arena_bytes);
    CHECK(plan.kind_bytes[static_cast<std::size_t>(MemoryKind::buffers)] < plan.arena_bytes / 50);
  }
}

TEST_CASE("between them the ranks hold every weight of the model") {
  using Holders = std::map<std::string, std::vector<int>>;
  const auto holders_of = [](const Layout& layout) {
    Holders holders;
    for (const Program& program : layout.programs()) {
      for (const ParameterSlice& slice : program.slices) {
        std::vector<int>& counts = holders[slice.name];
        counts.resize(slice.rows * slice.placement.columns);
        for (std::int64_t i = 0; i < slice.weight.count; ++i) {
          counts.at(slice.placement.whole_index(i)) = 1;
        }
      }
    }
    return holders;
  };
  std::mt19937 random(3);
  for (int i = 0; i < 30; ++i) {
    const Layout layout = random_layout(random);
    const Holders alone = holders_of({Config{.seq = layout.config.seq}, layout.model});
    INFO(layout.name());
    CHECK((holders_of(layout) == alone));
    for (const auto& [name, counts] : alone) {
      REQUIRE(std::reduce(counts.begin(), counts.end()) == std::ssize(counts));
    }
  }
}

}  // namespace
}  // namespace parorch::test
