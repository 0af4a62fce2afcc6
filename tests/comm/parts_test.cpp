// The parts of `parorch comm` that need no worker group.
#include <doctest/doctest.h>

#include <cstring>
#include <sstream>

#include "common/collective/pattern.hpp"
#include "orchestrator/comm/health.hpp"
#include "orchestrator/comm/transport.hpp"
#include "orchestrator/record/record_json.hpp"

namespace parorch::comm {
namespace {

template <class T>
std::vector<T> input_of(const Case& test, Member member) {
  std::vector<T> values(shape_of(test, member.size).input);
  write_input(test, member, [&](std::int64_t offset, std::span<const std::byte> bytes) {
    std::ranges::copy(bytes, std::as_writable_bytes(std::span(values)).begin() + offset);
  });
  return values;
}

template <class T>
std::string checked(const Case& test, Member member, const std::vector<T>& output) {
  return check_output(test, member, [&](std::int64_t offset, std::span<std::byte> bytes) {
    std::memcpy(bytes.data(), std::as_bytes(std::span(output)).data() + offset, bytes.size());
  });
}

/// The judged records of four GPUs that take `us(case)` for each case.
Records judged(const std::vector<Case>& cases, const std::function<double(const Case&)>& us,
               const std::string& profile = "") {
  Task task{.benchmark = {.groups = {{0, 1, 2, 3}}, .cases = cases},
            .ranks_per_node = {4},
            .backend = {"cuda"},
            .config = {.ranks = 4}};
  GroupOutcome outcome{.ranks = std::vector<RankReport>(4)};
  for (std::size_t i = 0; i < cases.size(); ++i) {
    for (RankReport& rank : outcome.ranks)
      rank.figures[case_figure(i)]["us"] = std::vector(5, us(cases[i]));
  }
  CollectiveRecords records = measured_records(task, outcome, "no-logs");
  judge(records, task, outcome);
  if (!profile.empty()) compare_with_profile(records, task, load_hardware(profile));
  return records_json(records);
}

}  // namespace

TEST_CASE("narrow floats have their standard bits") {
  CHECK(std::bit_cast<std::uint16_t>(Minifloat<std::uint16_t, 10>(-2.5F)) == 0xc100);
  CHECK(std::bit_cast<std::uint16_t>(Minifloat<std::uint16_t, 7>(3.0F)) == 0x4040);
  CHECK(std::bit_cast<std::uint8_t>(Minifloat<std::uint8_t, 3>(448.0F)) == 0x7e);
  CHECK(static_cast<float>(Minifloat<std::uint8_t, 3>(17.0F)) == 16);
  CHECK(static_cast<float>(Minifloat<std::uint8_t, 3>(0x1p-9F)) == 0x1p-9F);
}

TEST_CASE("verification catches one wrong element, and another rank's data") {
  const Case test{.collective = Collective::broadcast, .count = 200'000};
  std::vector<float> output = input_of<float>(test, {0, 3});
  CHECK(checked(test, {2, 3}, output).empty());
  CHECK_FALSE(checked(test, {2, 3}, input_of<float>(test, {1, 3})).empty());
  output.back() -= 1;
  const std::string complaint = checked(test, {2, 3}, output);
  CHECK(complaint.starts_with("element 199999 is"));
  CHECK(complaint.ends_with("(1 of 200000 wrong)"));
}

TEST_CASE("sums and products stay exact in float8 on many ranks") {
  using Float8 = Minifloat<std::uint8_t, 3>;
  for (const Reduction reduction : {Reduction::sum, Reduction::prod}) {
    const Case test{Collective::allreduce, reduction, Element::float8, 500};
    std::vector<Float8> total = input_of<Float8>(test, {0, 100});
    for (int rank = 99; rank > 0; --rank) {
      const std::vector<Float8> term = input_of<Float8>(test, {rank, 100});
      for (std::size_t i = 0; i < total.size(); ++i)
        total[i] = Float8(reduction == Reduction::sum ? total[i] + term[i] : total[i] * term[i]);
    }
    CHECK(checked(test, {0, 100}, total) == "");
  }
}

TEST_CASE("NCCL's log gives the transport to each peer of the group under test") {
  std::istringstream log(std::string(R"(
n1:7:7 [0] NCCL INFO NET/IB : Using [0]mlx5_0:1/RoCE [RO]; OOB eth0:10.0.0.1<0>
n1:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 9[1] via SHM/direct/direct
)") + kGroupMark + R"(
n1:7:9 [0] NCCL INFO Channel 00/04 : 0 1 2 3
n1:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read
n1:7:9 [0] NCCL INFO Channel 01/0 : 0[7000] -> 2[b000] via P2P/IPC
n1:7:9 [0] NCCL INFO Channel 00 : 0[0] -> 3[3] via SHM/direct/direct
n1:7:9 [0] NCCL INFO Channel 00/0 : 4[0] -> 0[0] [receive] via NET/IB/0/GDRDMA
n1:7:9 [0] NCCL INFO Channel 00/1 : 0[0] -> 5[1] [send] via NET/Socket/0/Shared
n1:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 6[2] [send] via NET/AWS Libfabric/0
)");
  CHECK(read_transports(log, 0, [](int peer) { return peer == 1; }) ==
        Transports{{1, {"NVLink"}},
                   {2, {"PCIe"}},
                   {3, {"shared memory"}},
                   {4, {"RoCE"}},
                   {5, {"sockets"}},
                   {6, {"network plugin AWS Libfabric"}}});
}

TEST_CASE("the fit recovers latency and bandwidth, and small messages give no bandwidth") {
  const auto us = [](const Case& test) { return 12 + static_cast<double>(test.count) * 4 / 1e5; };
  const Json fit = judged({{.count = 256}, {.count = 1 << 18}, {.count = 1 << 26}}, us)[0]["fit"];
  CHECK(fit["latency_us"].get<double>() == doctest::Approx(12));
  CHECK(fit["busbw_gb_per_s"].get<double>() == doctest::Approx(150));
  CHECK(judged({{.count = 256}, {.count = 1 << 14}}, us)[0]["fit"]["busbw_gb_per_s"].is_null());
}

TEST_CASE("only a large message is held against the profile's bandwidth") {
  const auto alarms = [](std::int64_t count, double gb_per_s) {
    const auto us = [&](const Case&) {
      return 1.5 * 4 * static_cast<double>(count) / gb_per_s / 1e3;
    };
    return judged({{.count = count}}, us, "H100").at(0).at("alarms");
  };
  CHECK(alarms(1 << 28, 300).empty());
  CHECK(alarms(1 << 28, 20).at(0).at("kind") == "low_bandwidth");
  CHECK(alarms(1 << 16, 20).empty());
}

TEST_CASE("one slow link is told from a slow rank") {
  std::vector<Case> pairs;
  for (const Ranks& pair : {Ranks{0, 1}, {0, 2}, {0, 3}, {1, 2}, {1, 3}, {2, 3}})
    pairs.push_back({.collective = Collective::sendrecv, .count = 1 << 22, .pair = pair});
  const auto alarms = [&](const std::function<bool(const Ranks&)>& slow) {
    std::set<std::string> all;
    for (const Json& record :
         judged(pairs, [&](auto& test) { return slow(test.pair) ? 900 : 300; })) {
      for (const Json& alarm : record["alarms"])
        all.insert(text_field(alarm, "kind") + text_field(alarm, "ranks"));
    }
    return all;
  };
  using Found = std::set<std::string>;
  CHECK(alarms([](const Ranks&) { return false; }).empty());
  CHECK(alarms([](const Ranks& pair) { return pair == Ranks{1, 3}; }) == Found{"slow_link[1,3]"});
  CHECK(alarms([](const Ranks& pair) { return pair[1] == 3; }) == Found{"slow_rank[3]"});
}

}  // namespace parorch::comm
