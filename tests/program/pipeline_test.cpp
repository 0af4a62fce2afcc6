#include "common/train/pipeline.hpp"

#include <doctest/doctest.h>

#include <algorithm>

#include "common/train/mesh.hpp"
#include "tests/program/layouts.hpp"

namespace parorch::test {
namespace {

std::vector<int> layer_counts(const Layout& layout) {
  std::vector<int> counts;
  for (const Chunk& chunk : split_layers(layout.config, layout.model)) {
    counts.push_back(chunk.layers);
  }
  return counts;
}

TEST_CASE("stages balance with the head counted") {
  // The head of 1.3B costs as much as two of its layers.
  CHECK(layer_counts(large_layout(Strategy::megatron, 1, 1, 2)) == std::vector{13, 11});
  CHECK(layer_counts(large_layout(Strategy::megatron, 1, 1, 5)) == std::vector{5, 5, 5, 6, 3});
  CHECK(layer_counts(large_layout(Strategy::megatron, 1, 1, 24)) == std::vector<int>(24, 1));
}

TEST_CASE("a stage warms up, then alternates") {
  std::string order;
  for (const Action& action : schedule_stage(std::vector<Chunk>(4, {0, 1, 1}), 4, 5, 1)) {
    if (action.kind != Action::Kind::compute) continue;
    order += (action.task.backward() ? "B" : "F") + std::to_string(action.task.microbatch);
  }
  CHECK(order == "F0F1F2B0F3B1F4B2B3B4");
}

TEST_CASE("the ideal clock gives the textbook bubble") {
  constexpr int kStages = 4;
  constexpr int kMicrobatches = 8;
  for (const int virtual_stages : {1, 2, 3}) {
    const std::vector<Chunk> chunks(std::size_t{kStages} * virtual_stages, {0, 1, 1});
    const std::int64_t end = schedule_stage(chunks, kStages, kMicrobatches, 0).back().time + 2;
    CHECK(end == 3 * (kMicrobatches * virtual_stages + kStages - 1));
  }
}

TEST_CASE("tensor-parallel ranks are neighbours") {
  const Mesh mesh(small_layout(Strategy::zero1, 2, 2, 3, 1).config, 9);
  CHECK(mesh.members(Group::tensor) == std::vector{8, 9});
  CHECK(mesh.members(Group::data) == std::vector{9, 11});
  CHECK(mesh.members(Group::pipeline) == std::vector{1, 5, 9});
  CHECK(mesh.members(Group::embedding) == std::vector{1, 9});
}

TEST_CASE("accumulated gradients are reduced once a step where the stage keeps them whole") {
  const auto reductions = [](Strategy strategy, int microbatches) {
    const Layout layout = small_layout(strategy, 2, 1, 1, microbatches);
    return std::ranges::count_if(
        build_step(layout.config, layout.model, 0).step, [](const Instruction& i) {
          return i.stream == Stream::data && !std::holds_alternative<op::AllGather>(i.op);
        });
  };
  CHECK(reductions(Strategy::zero0, 3) == 2);
  CHECK(reductions(Strategy::zero1, 3) == 2);
  CHECK(reductions(Strategy::zero2, 3) == 6);
}

TEST_CASE("a program can be read as text") {
  const Layout layout = small_layout(Strategy::zero0, 2, 1, 1, 1);
  const std::string text = dump(build_step(layout.config, layout.model, 0));
  CHECK(text.starts_with("    0 main     embed, forward, microbatch 0: #"));
  CHECK(text.find("data     all-reduce (data), backward layer 0") != std::string::npos);
}

}  // namespace
}  // namespace parorch::test
