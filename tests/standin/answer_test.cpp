// What the stand-in makes of NCCL's calls. tests/outside tries its kernel, where there is a GPU.
#include "worker/standin/answer.hpp"

#include <doctest/doctest.h>

#include "common/analysis/cost.hpp"

namespace parorch::standin {
namespace {

using Kind = Call::Kind;
constexpr std::size_t kCount = 1'000'000;

struct Job {
  Hardware hardware = load_hardware("A100");
  StandInSettings settings{.rank = 16, .ranks = 64, .node_size = 8, .links = hardware.links()};
  std::vector<float> from = std::vector<float>(8), to = std::vector<float>(8);

  static Group group_of(int size, int stride, int index = 0) {
    Group group{.index = index};
    for (int i = 0; i < size; ++i) group.ranks.push_back(16 + (i - index) * stride);
    return group;
  }
  [[nodiscard]] Answer play(const std::vector<Call>& calls, const Group& group) const {
    return answer(calls, group, settings);
  }
};

TEST_CASE_FIXTURE(Job, "the link model reaches the stand-in whole") {
  settings.links = load_hardware("H100").links();
  const Links parsed = StandInSettings::parse(settings.text()).value().links;
  for (const int ranks : {8, 512}) {
    const Transfer transfer{Exchange::all_reduce, ranks, 1e10};
    CHECK(parsed.transfer_ms(transfer, 8) == settings.links.transfer_ms(transfer, 8));
  }
}

TEST_CASE_FIXTURE(Job,
                  "a collective takes the simulator's time, on the nodes that its group spans") {
  const CostModel simulator(hardware, DType::bf16, settings.node_size);
  struct Shape {
    int size, stride, on_node;
  };
  for (const Shape shape : {Shape{8, 1, 8}, {32, 1, 8}, {4, 8, 1}, {8, 4, 2}}) {
    const auto ms = [&](Kind kind) {
      return play({{.kind = kind, .count = kCount}}, group_of(shape.size, shape.stride)).ms;
    };
    const auto simulated = [&](Exchange exchange, int parts) {
      return doctest::Approx(
          simulator.transfer_ms({exchange, shape.size, 4.0 * kCount * parts}, shape.on_node));
    };
    CHECK(ms(Kind::all_reduce) == simulated(Exchange::all_reduce, 1));
    CHECK(ms(Kind::all_gather) == simulated(Exchange::all_gather, shape.size));
    CHECK(ms(Kind::reduce_scatter) == simulated(Exchange::reduce_scatter, shape.size));
  }
  for (const Shape shape : {Shape{8, 1, 8}, {32, 1, 8}, {4, 8, 1}}) {
    std::vector<Call> calls;
    for (int peer = 0; peer < shape.size; ++peer) {
      for (const Kind kind : {Kind::send, Kind::receive})
        calls.push_back({.kind = kind, .count = kCount, .peer = peer});
    }
    const Transfer transfer{Exchange::all_to_all, shape.size, 4.0 * kCount * shape.size};
    CHECK(play(calls, group_of(shape.size, shape.stride)).ms ==
          doctest::Approx(simulator.transfer_ms(transfer, shape.on_node)));
  }
  const Answer alone =
      play({{.count = kCount, .reduction = {Reduction::Kind::sum}}}, group_of(1, 1));
  CHECK((alone.ms == 0 && alone.writes.empty()));
}

TEST_CASE_FIXTURE(Job, "grouped calls pay one latency, and a link works both ways at once") {
  const Group node = group_of(8, 1);
  const Call half{.count = kCount / 2};
  CHECK(play({half, half}, node).ms == doctest::Approx(play({{.count = kCount}}, node).ms));
  const Call send{.kind = Kind::send, .count = kCount, .peer = 1};
  const Call receive{.kind = Kind::receive, .count = kCount, .peer = 1};
  CHECK(play({send, receive}, node).ms == play({send}, node).ms);
  CHECK(play({send}, group_of(2, 8)).ms > 2 * play({send}, node).ms);
}

TEST_CASE_FIXTURE(Job, "peers hold what this rank holds") {
  const Group group = group_of(4, 1, 2);
  const auto write = [&](Kind kind, Reduction reduction, int root = 0) {
    return play({{kind, from.data(), to.data(), 2, Type::f32, root, reduction}}, group).writes;
  };
  const Write part = write(Kind::reduce_scatter, {Reduction::Kind::sum, 0.5}).at(0);
  CHECK((part.kind == Write::Kind::scale && part.number == 2 && part.from == &from[4]));
  CHECK(write(Kind::all_reduce, {}).at(0).kind == Write::Kind::copy);
  CHECK(write(Kind::all_gather, {}).at(0).copies == 4);
  CHECK(write(Kind::broadcast, {}, 1).empty());
  CHECK(write(Kind::broadcast, {}, 2).size() == 1);
}

TEST_CASE_FIXTURE(Job, "integers come back in an all-to-all, and are otherwise unknown") {
  const Group group = group_of(2, 1);
  const Call send{Kind::send, &from[2], nullptr, 2, Type::i32, 1};
  const Call receive{Kind::receive, nullptr, &to[2], 3, Type::i32, 1};
  const Answer message = play({send, receive}, group);
  CHECK((message.unknown_integers && message.writes.empty()));

  const Answer all =
      play({{Kind::send, from.data(), nullptr, 2, Type::i32, 0}, send, receive}, group);
  CHECK_FALSE(all.unknown_integers);
  REQUIRE(all.writes.size() == 2);
  CHECK((all.writes[0].from == &from[2] && all.writes[0].to == &to[2] && all.writes[0].bytes == 8));
  CHECK((all.writes[1].kind == Write::Kind::zero && all.writes[1].to == &to[4]));
  CHECK(play({{Kind::receive, nullptr, to.data(), 2, Type::bf16, 1}}, group).writes.at(0).kind ==
        Write::Kind::random);
}

TEST_CASE_FIXTURE(Job, "the settings survive the environment") {
  CHECK(StandInSettings::parse(settings.text()).value().text() == settings.text());
  CHECK_FALSE(StandInSettings::parse("0 8 8"));
}

}  // namespace
}  // namespace parorch::standin
