#include "common/analysis/breakdown.hpp"

#include <doctest/doctest.h>

#include <nlohmann/json.hpp>

namespace parorch::test {
namespace {

TEST_CASE("every moment of a step counts once") {
  const Tensor data{0, DType::bf16, 0, 50};
  Program program;
  std::vector<Span> spans;
  const auto ran = [&](const Op& operation, double start_ms, double end_ms) {
    program.step.push_back({operation});
    spans.push_back({start_ms, end_ms});
  };
  ran(op::Receive{Group::pipeline, data}, 0, 3);  // 2 of bubble, then under the matmul.
  ran(op::Matmul{}, 2, 8);                        // 4 alone, 2 beside the update.
  ran(op::AdamW{}, 6, 9);
  ran(op::AllReduce{Group::data, data}, 5, 12);  // Exposed from 9.
  ran(op::Join{}, 9, 12);
  ran(op::Attention{}, 13, 14);  // After 1 of nothing.

  const Json breakdown = break_down(program, spans);
  CHECK(breakdown["step_ms"] == 14);
  CHECK(breakdown["categories_ms"] == Json{{"matmul", 5},
                                           {"attention", 1},
                                           {"optimizer", 2},
                                           {"other_compute", 0},
                                           {"communication", 3},
                                           {"copy", 0},
                                           {"idle", 3}});
  CHECK(breakdown["communication_ms"] == Json{{"total", 7}, {"exposed", 3}});
  CHECK(breakdown["bubble_ms"] == 2);
  CHECK(breakdown["collectives"][0] == Json{{"collective", "all-reduce"},
                                            {"group", "data"},
                                            {"calls", 1},
                                            {"bytes", 100},
                                            {"total_ms", 7},
                                            {"exposed_ms", 3}});
}

TEST_CASE("a matmul that is held up by the host's update is not charged with it") {
  Program program;
  program.step = {{op::Matmul{}}, {op::HostAdamW{}}};
  const std::vector<Span> spans = {{0, 7}, {1, 6}};
  const Json times = break_down(program, spans)["categories_ms"];
  CHECK(times["matmul"] == 2);
  CHECK(times["optimizer"] == 5);
}

}  // namespace
}  // namespace parorch::test
