#include "orchestrator/classify/peers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "common/base/words.hpp"

namespace parorch {
namespace {

/// Each rank's line about a collective that timed out, by what it had called.
using RanksByCall = std::map<std::string, std::map<int, const Finding*>>;

std::vector<int> ranks_in(const std::map<int, const Finding*>& lines) {
  std::vector<int> ranks;
  ranks.reserve(lines.size());
  for (const auto& entry : lines) ranks.push_back(entry.first);
  return ranks;
}

std::string said_by(const GroupEvidence& group, int rank, const Finding& finding) {
  return said_of(group, rank, ": " + finding.cited());
}

/// Ranks of different process groups wait in different collectives as a matter of course. So only
/// calls with one sequence number are compared, unless a single rank differs from all the others.
RanksByCall differing_calls(const GroupEvidence& group) {
  std::map<std::int64_t, RanksByCall> by_sequence;
  RanksByCall all;
  std::size_t waiters = 0;
  for (int rank = 0; rank < std::ssize(group.ranks); ++rank) {
    const auto& findings = group.ranks[rank].output.findings();
    const auto found = std::ranges::find_if(findings, [](const Finding& finding) {
      return finding.clue == Clue::waited && finding.details.collective;
    });
    if (found == findings.end()) continue;
    const TimedOutCollective& collective = *found->details.collective;
    by_sequence[collective.sequence][collective.call][rank] = all[collective.call][rank] = &*found;
    ++waiters;
  }
  const auto alone = [](const auto& call) { return call.second.size() == 1; };
  if (waiters == group.ranks.size() && waiters > 2 && all.size() == 2 &&
      std::ranges::any_of(all, alone)) {
    return all;
  }
  return by_sequence.size() == 1 && all.size() > 1 ? all : RanksByCall();
}

std::optional<Verdict> from_watchdogs(const GroupEvidence& group) {
  constexpr std::size_t kMostCalls = 4;
  const RanksByCall calls = differing_calls(group);
  if (calls.empty()) return std::nullopt;
  Verdict verdict{Status::timeout, "", {.hint = std::string(kMismatchHint)}};
  std::vector<std::string> parts;
  std::vector<int> alone;
  for (const auto& [call, lines] : calls) {
    if (lines.size() == 1) alone.push_back(lines.begin()->first);
    if (parts.size() == kMostCalls) continue;
    parts.push_back(fmt::format("{} in {}", name_ranks(group, ranks_in(lines)), call));
    verdict.failure.evidence.push_back(
        said_by(group, lines.begin()->first, *lines.begin()->second));
  }
  verdict.error = "the ranks timed out in different collectives: " + joined(parts, "; ");
  if (alone.size() == 1 && calls.size() == 2) verdict.failure.rank = alone.front();
  return verdict;
}

/// A rank that differs names one of the others, and all of those name it.
std::optional<int> rank_that_others_name(const GroupEvidence& group) {
  std::map<int, int> votes;
  for (const RankEvidence& rank : group.ranks) {
    const Finding* finding = rank.output.first(Clue::mismatch);
    if (finding != nullptr && finding->details.named_rank) ++votes[*finding->details.named_rank];
  }
  std::erase_if(votes, [](const auto& entry) { return entry.second < 2; });
  if (votes.size() != 1 || votes.begin()->first >= std::ssize(group.ranks)) return std::nullopt;
  return votes.begin()->first;
}

std::optional<Verdict> from_own_port(const GroupEvidence& group, bool link_failed) {
  for (const Clue clue : {Clue::link_down, Clue::link_changed}) {
    if (clue == Clue::link_changed && !link_failed) break;
    for (int rank = 0; rank < std::ssize(group.ranks); ++rank) {
      const Finding* event = group.ranks[rank].output.first(clue);
      if (event == nullptr) continue;
      return Verdict{Status::nccl_crash,
                     said_of(group, rank, ": " + event->line),
                     {.rank = rank,
                      .evidence = {said_by(group, rank, *event)},
                      .hint = std::string(event->signature->hint)}};
    }
  }
  return std::nullopt;
}

/// The peer that most ranks could not reach, with their lines. Empty if there is a tie.
std::pair<std::string, std::map<int, const Finding*>> most_missed_peer(const GroupEvidence& group) {
  std::map<std::string, std::map<int, const Finding*>> by_peer;
  for (int rank = 0; rank < std::ssize(group.ranks); ++rank) {
    const Finding* finding = group.ranks[rank].output.first(Clue::comm_link);
    if (finding == nullptr || finding->details.peer.empty()) continue;
    const auto known = group.hosts_by_address.find(finding->details.peer);
    by_peer[known == group.hosts_by_address.end() ? finding->details.peer : known->second][rank] =
        finding;
  }
  const auto size = [](const auto& entry) { return entry.second.size(); };
  const auto most = std::ranges::max_element(by_peer, {}, size);
  if (most == by_peer.end() || std::ranges::count(by_peer, size(*most), size) > 1) return {};
  return *most;
}

/// A NIC that fails says nothing, and those that send to it run out of retries.
std::optional<Verdict> from_far_end(const GroupEvidence& group,
                                    const std::vector<RankOutcome>& outcomes) {
  const auto [peer, lines] = most_missed_peer(group);
  if (lines.empty()) return std::nullopt;
  std::set<int> victims;
  for (const RankOutcome& outcome : outcomes) {
    if (outcome.victim()) victims.insert(outcome.rank);
  }
  std::set<std::string> all_hosts;
  std::set<std::string> complaining_hosts;
  std::vector<int> on_peer;
  std::vector<int> others;
  for (int rank = 0; rank < std::ssize(group.ranks); ++rank) {
    const std::string& host = group.ranks[rank].host;
    all_hosts.insert(host);
    if (lines.contains(rank)) {
      complaining_hosts.insert(host);
    } else if (lower_case(host) == lower_case(peer)) {
      on_peer.push_back(rank);
    } else if (!victims.contains(rank)) {
      others.push_back(rank);
    }
  }
  // The ranks of one host share its NICs, so they are one witness.
  const std::size_t witnesses = all_hosts.size() > 1 ? complaining_hosts.size() : lines.size();
  const bool peer_is_silent = !on_peer.empty() && std::ranges::none_of(on_peer, [&](int rank) {
    return group.ranks[rank].output.first(Clue::comm_link) != nullptr;
  });
  if ((witnesses < 2 && !peer_is_silent) || lines.size() == group.ranks.size()) return std::nullopt;
  const auto& [first_rank, first] = *lines.begin();
  Verdict verdict{Status::nccl_crash,
                  fmt::format("{} could not reach {}: {}", name_ranks(group, ranks_in(lines)), peer,
                              first->line),
                  {.evidence = {said_by(group, first_rank, *first)},
                   .hint = fmt::format("look at {} first; {}", peer, first->signature->hint)}};
  const std::vector<int>& suspects = on_peer.empty() ? others : on_peer;
  if (suspects.size() == 1) verdict.failure.rank = suspects.front();
  if (!on_peer.empty() || group.from_log)
    verdict.failure.host = on_peer.empty() ? peer : group.ranks[on_peer.front()].host;
  return verdict;
}

}  // namespace

std::optional<Verdict> from_mismatch(const GroupEvidence& group,
                                     const std::vector<RankOutcome>& outcomes) {
  const auto told = std::ranges::find(outcomes, Clue::mismatch, &RankOutcome::clue);
  if (told == outcomes.end()) return from_watchdogs(group);
  // Without a watchdog's line before it, the others only waited for the rank that raised this.
  const Finding* timeout = find_anywhere(group, Clue::waited);
  const bool raised = group.ranks[told->rank].output.first(Clue::mismatch)->ends_traceback;
  const bool timed_out = timeout != nullptr && (!raised || timeout->at_s < told->at_s);
  Verdict verdict{
      timed_out ? Status::timeout : Status::crash,
      told->summary.substr(2),
      {.rank = rank_that_others_name(group), .evidence = told->lines, .hint = told->hint}};
  if (verdict.failure.rank) {
    verdict.error =
        said_of(group, *verdict.failure.rank, " differs from the others: " + verdict.error);
  }
  return verdict;
}

std::optional<Verdict> from_failed_link(const GroupEvidence& group,
                                        const std::vector<RankOutcome>& outcomes) {
  const auto noticed = std::ranges::find_if(outcomes, [](const RankOutcome& outcome) {
    return outcome.status == Status::nccl_crash && outcome.clue != Clue::link_down;
  });
  std::optional<Verdict> verdict = from_own_port(group, noticed != outcomes.end());
  if (!verdict) return from_far_end(group, outcomes);
  if (noticed != outcomes.end() && noticed->rank != verdict->failure.rank)
    verdict->failure.evidence.push_back(noticed->lines.front());
  return verdict;
}

}  // namespace parorch
