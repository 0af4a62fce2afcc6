#include <doctest/doctest.h>

#include <map>
#include <numeric>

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
