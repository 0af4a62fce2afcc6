#include "orchestrator/classify/stall.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <map>
#include <set>

#include "orchestrator/classify/rank_outcome.hpp"

namespace parorch {
namespace {

constexpr std::size_t kMaxPlaces = 8;
/// Heartbeats come several times a second.
constexpr double kSilentS = 1.5;

using Ranks = std::vector<int>;

struct Suspects {
  Ranks ranks;
  std::string what;
  std::string hint;
  bool by_silence = false;
};

std::string place_of(const RankEvidence& rank) {
  const protocol::Progress& progress = rank.progress;
  std::string place = progress.where.empty() ? progress.phase : progress.where;
  if (!place.empty()) place = " in " + place;
  if (progress.step >= 0) place += fmt::format(" at step {}", progress.step);
  return place;
}

class Stall {
 public:
  Stall(const GroupEvidence& group, const Ranks& gave_up) : group_(group), gave_up_(gave_up) {}

  /// The first test that some ranks meet and others do not.
  [[nodiscard]] Suspects suspects() const {
    const Ranks left =
        where([](const RankEvidence& rank) { return rank.exit && rank.exit->clean(); });
    const Ranks running =
        where([](const RankEvidence& rank) { return !rank.exit || !rank.exit->clean(); });
    constexpr std::string_view kLook =
        "the others waited for a rank that is stuck or slow, as in saving, evaluating or loading "
        "data: look at its last lines, and use py-spy dump or gdb -p while it hangs";
    constexpr std::string_view kNeverCame = "never reached the point where the others wait";
    std::vector<Suspects> tests = {
        {where([](const RankEvidence& rank) { return rank.frozen; }), "was stopped by a signal",
         "something sent it SIGSTOP, or a debugger holds it"},
        {where([&](const RankEvidence& rank) { return silent(rank); }),
         "stopped sending heartbeats",
         "the whole process is stuck: check its host for swapping, a hung file system or driver"},
        {gave_up_.empty() && left.size() > running.size() ? running : Ranks{},
         "did not end when the others had", "look for a thread or child process that it waits for"},
        {left, "exited with code 0 while others still needed it",
         "every rank must make the same collective calls: look for an early return or uneven data"},
        {any_waits() ? where([](const RankEvidence& rank) { return !rank.progress.waiting; })
                     : Ranks{},
         "stopped", std::string(kLook)},
        {known_absent(), std::string(kNeverCame), std::string(kLook)},
        {gave_up_.empty() ? behind() : running,
         std::string(group_.from_log && running.size() > 1 ? "logged no timeout" : kNeverCame),
         std::string(kLook), true},
    };
    for (Suspects& test : tests) {
      if (!test.ranks.empty() && test.ranks.size() < group_.ranks.size()) return std::move(test);
    }
    return {};
  }

  /// One line for each place, such as "ranks 0-2 waiting in all-reduce at step 4".
  [[nodiscard]] std::vector<std::string> places(const Ranks& except) const {
    std::map<std::string, Ranks> by_place;
    for (const int number : where([](const RankEvidence& rank) { return !rank.exit; })) {
      const RankEvidence& rank = at(number);
      const std::string place = place_of(rank);
      if (std::ranges::binary_search(except, number) || place.empty()) continue;
      by_place[(rank.progress.waiting ? " waiting" : "") + place].push_back(number);
    }
    std::vector<std::string> lines;
    for (const auto& [place, ranks] : by_place) {
      if (lines.size() < kMaxPlaces) lines.push_back(name_ranks(group_, ranks) + place);
    }
    return lines;
  }

  [[nodiscard]] const RankEvidence& at(int rank) const {
    return group_.ranks.at(static_cast<std::size_t>(rank));
  }

 private:
  /// Among the ranks that have not given up.
  [[nodiscard]] Ranks where(const std::function<bool(const RankEvidence&)>& test) const {
    Ranks ranks;
    for (int rank = 0; rank < std::ssize(group_.ranks); ++rank) {
      if (!std::ranges::binary_search(gave_up_, rank) && test(at(rank))) ranks.push_back(rank);
    }
    return ranks;
  }

  /// Those that a monitored barrier names, or that say they were in no collective when told of the
  /// timeout, whatever they did next.
  [[nodiscard]] Ranks known_absent() const {
    std::set<int> ranks;
    for (int rank = 0; rank < std::ssize(group_.ranks); ++rank) {
      const Finding* root = at(rank).output.root_finding();
      if (root == nullptr) continue;
      if (root->clue == Clue::alerted && root->details.in_collective == false) ranks.insert(rank);
      const auto named = root->clue == Clue::waited ? root->details.named_rank : std::nullopt;
      if (named && *named >= 0 && *named < std::ssize(group_.ranks)) ranks.insert(*named);
    }
    return {ranks.begin(), ranks.end()};
  }

  [[nodiscard]] bool silent(const RankEvidence& rank) const {
    return !rank.exit && rank.heartbeat_s && group_.now_s - *rank.heartbeat_s > kSilentS;
  }

  [[nodiscard]] bool any_waits() const {
    return !where([](const RankEvidence& rank) { return rank.progress.waiting; }).empty();
  }

  /// Only where every rank reports steps: many programs report from rank 0 alone.
  [[nodiscard]] Ranks behind() const {
    const int fewest =
        std::ranges::min_element(group_.ranks, {}, &RankEvidence::steps_done)->steps_done;
    if (fewest == 0) return {};
    return where([&](const RankEvidence& rank) { return rank.steps_done == fewest; });
  }

  const GroupEvidence& group_;
  const Ranks& gave_up_;
};

/// Whether the time ran out on a group that was getting on, at the pace that it had shown so far.
bool was_moving(const GroupEvidence& group) {
  return std::ranges::any_of(group.ranks, [&](const RankEvidence& rank) {
    const double pace_s = rank.steps_done > 0 ? rank.moved_s / rank.steps_done : 0;
    return !rank.exit && rank.moved_s > 0 &&
           group.now_s - rank.moved_s < std::max({1.0, 2 * pace_s, group.limit_s / 10});
  });
}

}  // namespace

Verdict explain_stall(const GroupEvidence& group, const std::vector<int>& gave_up) {
  const Stall stall(group, gave_up);
  Verdict verdict{.status = Status::timeout};
  if (!gave_up.empty()) {
    verdict.error = name_ranks(group, gave_up) + " gave up waiting";
  } else if (group.deadline == Deadline::stall) {
    verdict.error = fmt::format("no progress for {:g} s", group.limit_s);
  } else {
    verdict.error = fmt::format("not finished after {:g} s", group.limit_s);
  }

  const bool moving = gave_up.empty() && group.deadline == Deadline::timeout && was_moving(group);
  const Suspects suspects = moving ? Suspects{} : stall.suspects();
  if (suspects.by_silence && !group.has_every_waiter && suspects.ranks.size() == 1 &&
      stall.at(suspects.ranks.front()).output.findings().empty()) {
    verdict.error += ", and the log does not show for which rank";
    verdict.failure.hint = suspects.hint;
    return verdict;
  }
  std::vector<std::string> lines = stall.places(suspects.ranks);
  if (!suspects.ranks.empty()) {
    const RankEvidence& first = stall.at(suspects.ranks.front());
    lines.insert(lines.begin(), name_ranks(group, suspects.ranks) + " " + suspects.what +
                                    (first.exit ? "" : place_of(first)));
    if (suspects.ranks.size() == 1) verdict.failure.rank = suspects.ranks.front();
    verdict.failure.hint = suspects.hint;
  } else if (moving) {
    verdict.error += ", though still moving";
    verdict.failure.hint = "raise timeout, or run fewer steps";
  } else if (!gave_up.empty()) {
    verdict.failure.hint =
        "no rank stands out: if the step is only slow, raise the process group's timeout; else "
        "suspect the fabric, and try NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1, and NCCL_DEBUG=INFO";
  } else {
    verdict.failure.hint = fmt::format(
        "if it is only slow, raise {}; a silent hang in a collective is often PCIe peer-to-peer: "
        "try NCCL_P2P_DISABLE=1, and NCCL_DEBUG=INFO",
        group.deadline == Deadline::stall ? "stall_timeout" : "timeout");
  }
  for (std::size_t i = 0; i < std::min<std::size_t>(lines.size(), 2); ++i) {
    verdict.error += (i == 0 ? ": " : "; ") + lines[i];
  }
  const int quoted = suspects.ranks.empty() ? 0 : suspects.ranks.front();
  for (const std::string& line : stall.at(quoted).output.last_lines()) {
    if (group.from_log && suspects.ranks.size() != 1) break;
    lines.push_back(said_of(group, quoted, ": " + line));
  }
  if (lines.empty()) lines.push_back(verdict.error);
  verdict.failure.evidence = std::move(lines);
  return verdict;
}

}  // namespace parorch
