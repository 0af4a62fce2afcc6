#include "worker/rank/benchmark.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <numeric>

#include "common/collective/pattern.hpp"

namespace parorch {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using comm::Case;
using comm::Collective;

/// Adds up the spells in which the process did not run at all. Collectives cannot tell whose those
/// are, since every rank waits them out.
class PauseMeter {
 public:
  [[nodiscard]] Json figure() const {
    const std::chrono::duration<double> watched = Clock::now() - began_;
    return {{"paused_s", paused_s_.load()}, {"watched_s", watched.count()}};
  }

 private:
  void watch(const std::stop_token& stop) {
    for (auto last = Clock::now(); !stop.stop_requested();) {
      std::this_thread::sleep_for(5ms);
      const auto now = Clock::now();
      const std::chrono::duration<double> gap = now - std::exchange(last, now);
      if (gap > 20ms) paused_s_ += gap.count();
    }
  }

  Clock::time_point began_ = Clock::now();
  std::atomic<double> paused_s_ = 0;
  std::jthread thread_{[this](const std::stop_token& stop) { watch(stop); }};
};

std::optional<comm::Member> member_of(const comm::Ranks& group, int rank) {
  const auto place = std::ranges::find(group, rank);
  if (place == group.end()) return std::nullopt;
  return comm::Member{static_cast<int>(place - group.begin()), static_cast<int>(group.size())};
}

class Bench {
 public:
  Bench(Rank& rank, const comm::Benchmark& benchmark, Interconnect& interconnect)
      : rank_(rank), benchmark_(benchmark), interconnect_(interconnect) {}

  void connect() {
    comm::Ranks all(rank_.seat.ranks);
    std::iota(all.begin(), all.end(), 0);
    meeting_.group = group_ = interconnect_.open("all", all, rank_.peers);
    run(meeting_);
    for (const comm::Ranks& group : benchmark_.groups) {
      if (member_ || !(member_ = member_of(group, rank_.seat.rank)) || group == all) continue;
      std::puts(comm::kGroupMark);
      group_ = interconnect_.open(fmt::format("group of rank {}", group[0]), group, rank_.peers);
    }
  }

  void run_case(std::size_t index) {
    const Case& test = benchmark_.cases[index];
    rank_.heartbeat.enter(fmt::format("case {} of {}", index + 1, benchmark_.cases.size()));
    const auto member = test.pair.empty() ? member_ : member_of(test.pair, rank_.seat.rank);
    const bool checks_barrier = benchmark_.verify && test.collective == Collective::barrier;
    Json figure = Json::object();
    std::optional<Call> call;
    if (member) call = prepare(test, *member, figure);
    run(meeting_);
    if (call || test.pair.empty()) figure["us"] = iterate(test, call);
    if (checks_barrier) figure["wrong"] = check_barrier(call);
    if (call && benchmark_.verify && !checks_barrier) figure["wrong"] = check(test, *member, *call);
    if (member) rank_.link.send(protocol::Report{{{comm::case_figure(index), figure}}});
  }

 private:
  [[nodiscard]] bool at_fault(comm::FaultKind kind) const {
    return benchmark_.fault_rank == rank_.seat.rank && benchmark_.fault == kind;
  }

  /// After `before`, if there is one, which it does not time.
  double run(const Call& call, const std::optional<Call>& before = {}, bool matmul = false) {
    rank_.heartbeat.wait_in(name_of(call.collective));
    if (before) interconnect_.queue(*before);
    if (at_fault(comm::FaultKind::slow) && &call != &meeting_) std::this_thread::sleep_for(60ms);
    const double us = interconnect_.time_us(call, matmul);
    rank_.heartbeat.wait_in("");
    rank_.heartbeat.tick();
    return us;
  }

  /// Fills the input and makes the call once, since libraries connect on first use.
  std::optional<Call> prepare(const Case& test, comm::Member member, Json& figure) {
    const comm::Shape shape = shape_of(test, member.size);
    interconnect_.reserve(shape.input * size_of(test.element),
                          shape.output * size_of(test.element));
    write_input(test, member, [&](std::int64_t offset, std::span<const std::byte> bytes) {
      interconnect_.write_input(offset, bytes);
      rank_.heartbeat.tick();
    });
    Call call{group_, test.collective, test.reduction, test.element, shape.part};
    call.to = (member.index + 1) % member.size;
    call.from = (member.index + member.size - 1) % member.size;
    if (!test.pair.empty()) call.to = call.from = test.pair.at(call.to);
    try {
      run(call, {}, benchmark_.matmul);
    } catch (const Unsupported& refusal) {
      figure["refused"] = refusal.what();
      return std::nullopt;
    }
    return call;
  }

  /// A rank with no call only attends the meetings.
  std::vector<double> iterate(const Case& test, const std::optional<Call>& call) {
    if (at_fault(comm::FaultKind::kill)) std::raise(SIGKILL);
    while (at_fault(comm::FaultKind::hang)) pause();
    std::optional<Call> line_up;
    if (benchmark_.line_up) line_up = meeting_;
    if (call && !test.pair.empty()) {
      line_up = call;
      line_up->part = 1;
    }
    std::vector<double> times_us;
    for (int i = -benchmark_.warmup; i < benchmark_.iterations; ++i) {
      if (call) {
        const double us = run(*call, line_up, benchmark_.matmul);
        if (i >= 0) times_us.push_back(std::round(us * 1000) / 1000);
      } else if (line_up) {
        run(meeting_);
      }
    }
    return times_us;
  }

  std::string check(const Case& test, comm::Member member, const Call& call) {
    const std::int64_t count = shape_of(test, member.size).output;
    const std::int64_t size = size_of(test.element);
    interconnect_.spoil_output(0, count * size);
    run(call, {}, benchmark_.matmul);
    if (at_fault(comm::FaultKind::wrong)) interconnect_.spoil_output(count / 2 * size, size);
    return check_output(test, member, [&](std::int64_t offset, std::span<std::byte> bytes) {
      interconnect_.read_output(offset, bytes);
      rank_.heartbeat.tick();
    });
  }

  /// Each group's last rank holds back once all have started their clocks.
  std::string check_barrier(const std::optional<Call>& call) {
    constexpr auto kDelay = 20ms;
    const auto start = Clock::now();
    rank_.peers.barrier(fmt::format("barrier check {}", ++barrier_checks_));
    if (!call) return "";
    if (member_->index == member_->size - 1) std::this_thread::sleep_for(kDelay);
    run(*call);
    return Clock::now() - start < kDelay ? "it left before the last rank had entered" : "";
  }

  Rank& rank_;
  const comm::Benchmark& benchmark_;
  Interconnect& interconnect_;
  Call meeting_;  ///< A barrier of all ranks, so that sibling groups keep in step.
  int group_ = 0;
  std::optional<comm::Member> member_;
  int barrier_checks_ = 0;
};

}  // namespace

void run_benchmark(Rank& rank, const comm::Benchmark& benchmark, Interconnect& interconnect) {
  Bench bench(rank, benchmark, interconnect);
  protocol::Report report;
  try {
    bench.connect();
    interconnect.report(report.figures);
    const PauseMeter pauses;
    for (std::size_t index = 0; index < benchmark.cases.size(); ++index) bench.run_case(index);
    report.figures["pauses"] = pauses.figure();
  } catch (const Unsupported& refusal) {
    // The settings rule out even the meetings.
    report.figures["refused"] = refusal.what();
  }
  rank.link.send(report);
}

}  // namespace parorch
