#include "common/analysis/deadlock.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <numeric>

#include "tests/program/layouts.hpp"

namespace parorch::test {
namespace {

template <class Body>
auto first_of(std::vector<Instruction>& step) {
  return std::ranges::find_if(step,
                              [](const auto& i) { return std::holds_alternative<Body>(i.op); });
}

void check_no_deadlock(const Layout& layout) {
  const auto problem = find_deadlock(layout.programs());
  REQUIRE_MESSAGE(!problem, layout.name(), ": ", problem.value_or(""));
}

void check_variants(int dp, int tp, int pp) {
  for (const Strategy strategy :
       {Strategy::zero0, Strategy::zero1, Strategy::zero2, Strategy::zero3}) {
    if (dp == 1 && strategy != Strategy::zero0) break;  // Alone, every stage is the same program.
    for (int virtual_stages = 1; virtual_stages <= std::min(pp, 2); ++virtual_stages) {
      Layout layout = small_layout(strategy, dp, tp, pp, 2, virtual_stages);
      check_no_deadlock(layout);
      layout.config.sequence_parallel = true;
      if (tp > 1) check_no_deadlock(layout);
    }
  }
}

TEST_CASE("no layout of up to 64 ranks can deadlock") {
  for (int dp = 1; dp <= 64; ++dp) {
    for (int tp = 1; dp * tp <= 64; ++tp) {
      for (int pp = 1; dp * tp * pp <= 64; ++pp) check_variants(dp, tp, pp);
    }
  }
}

Layout with_experts(Layout layout, int ep) {
  layout.config.ep = ep;
  LayerSpec& layer = layout.model.layer_pattern.front();
  layer.feed_forward = {};
  layer.experts = {.count = 2 * ep, .top_k = 2, .width = layout.model.width, .bias = true};
  return layout;
}

void check_expert_variants(int ep, int holders, int tp, int pp) {
  for (const Strategy strategy :
       {Strategy::zero0, Strategy::zero1, Strategy::zero2, Strategy::zero3}) {
    // The switches take turns, since all their combinations would take minutes.
    const int turn = ep + holders + static_cast<int>(strategy);
    Layout layout = with_experts(
        small_layout(strategy, ep * holders, tp, pp, 2, pp > 1 ? 1 + turn % 2 : 1), ep);
    layout.config.sequence_parallel = tp > 1 && turn % 4 < 2;
    layout.config.recompute = turn % 3 == 0 ? Recompute::full : Recompute::none;
    INFO("ep ", ep);
    check_no_deadlock(layout);
  }
}

TEST_CASE("no layout of experts on up to 64 ranks can deadlock") {
  for (int ep = 1; ep <= 64; ++ep) {
    for (const int holders : {1, 2, 3}) {
      for (const int tp : {1, 2, 4}) {
        for (int pp = 1; pp <= 4 && ep * holders * tp * pp <= 64; ++pp)
          check_expert_variants(ep, holders, tp, pp);
      }
    }
  }
}

TEST_CASE("no large-job layout of up to 64 ranks can deadlock, with or without experts") {
  for (const Layout& layout : large_job_layouts()) {
    check_no_deadlock(layout);
    check_no_deadlock(with_experts(layout, std::gcd(layout.config.shard_group_size(), 6)));
  }
}

TEST_CASE("the check catches a rank that leaves the ring of keys and values") {
  std::vector<Program> programs =
      with_context(small_layout(Strategy::zero0, 1, 1, 1, 1), 3).programs();
  first_of<op::SendReceive>(programs[1].step)->op = op::Join{};
  CHECK(find_deadlock(programs).value_or("").find("(context)") != std::string::npos);
}

TEST_CASE("the check catches a rank that skips an all-to-all") {
  std::vector<Program> programs =
      with_experts(small_layout(Strategy::zero0, 2, 1, 1, 1), 2).programs();
  first_of<op::AllToAll>(programs[0].step)->op = op::Join{};
  CHECK(find_deadlock(programs).value_or("").find("all-to-all (expert)") != std::string::npos);
}

TEST_CASE("no count of microbatches can deadlock a pipeline") {
  for (const int pp : {2, 3, 4, 5, 8}) {
    for (int virtual_stages = 1; virtual_stages <= 3; ++virtual_stages) {
      for (int microbatches = 1; microbatches <= 3 * pp + 1; ++microbatches) {
        Layout layout = small_layout(Strategy::zero0, 1, 1, pp, microbatches, virtual_stages);
        check_no_deadlock(layout);
        layout.config.pipeline_schedule = PipelineSchedule::zero_bubble;
        check_no_deadlock(layout);
      }
    }
  }
}

TEST_CASE("random layouts cannot deadlock") {
  std::mt19937 random(1);
  for (int i = 0; i < 200; ++i) check_no_deadlock(random_layout(random));
}

TEST_CASE("the check catches broken programs") {
  std::vector<Program> programs = small_layout(Strategy::zero0, 2, 1, 2, 2).programs();
  std::vector<Instruction>& step = programs[0].step;
  std::string expected;
  SUBCASE("a receive before the send that it depends on") {
    std::iter_swap(first_of<op::Send>(step), first_of<op::Receive>(step));
    expected = "deadlock of 4 of 4 ranks; rank 0 is at receive (pipeline), backward";
  }
  SUBCASE("a collective of another size") {
    --std::get<op::AllReduce>(first_of<op::AllReduce>(step)->op).data.count;
    expected = "the ranks disagree";
  }
  SUBCASE("two messages of one size, swapped") {
    std::get<op::Send>(first_of<op::Send>(step)->op).tag += 4;
    expected = "the ranks disagree";
  }
  SUBCASE("a rank that leaves early") {
    step.pop_back();
    expected = "deadlock of 1 of 4 ranks; rank 2 is at all-reduce (pipeline)";
  }
  SUBCASE("a group that differs") {
    programs[0].groups[0] = {0, 2};
    expected = "disagree on who is in their data group";
  }
  const std::string problem = find_deadlock(programs).value_or("none");
  CHECK_MESSAGE(problem.find(expected) != std::string::npos, problem);
}

}  // namespace
}  // namespace parorch::test
