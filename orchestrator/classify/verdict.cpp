#include "orchestrator/classify/verdict.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>

#include "orchestrator/classify/peers.hpp"
#include "orchestrator/classify/rank_outcome.hpp"
#include "orchestrator/classify/stall.hpp"

namespace parorch {
namespace {

using RankOutcomes = std::vector<RankOutcome>;

/// How long the others get after the first failure. The longest leaves time to end them within 3 s.
constexpr double kSettleCertainS = 0.1;
constexpr double kSettleLikelyS = 0.75;
constexpr double kSettleUnknownS = 1.8;
/// How long a rank may sit silent after an uncaught exception.
constexpr double kTeardownS = 10;
/// How much earlier a failure must be to outweigh one that is one grade more telling.
constexpr double kHeadStartS = 0.5;
/// Failures closer than this have no order.
constexpr double kAtOnceS = 0.25;

constexpr std::string_view kDivergedHint =
    "lower lr, set clip, or use a wider dtype, and do not resume from a checkpoint saved after "
    "this";
constexpr std::string_view kBadGradientsHint =
    "the gradients are NaN from there on, and a loss of 0 is the trainer hiding NaN: go back to a "
    "checkpoint before that line, and lower lr, use bf16 in place of fp16, or look for a batch "
    "without labels";

RankOutcomes gather(const GroupEvidence& group) {
  RankOutcomes outcomes;
  for (int rank = 0; rank < std::ssize(group.ranks); ++rank) {
    if (auto outcome = outcome_of(group, rank)) outcomes.push_back(std::move(*outcome));
  }
  return outcomes;
}

const RankEvidence& rank_of(const GroupEvidence& group, const RankOutcome& outcome) {
  return group.ranks.at(static_cast<std::size_t>(outcome.rank));
}

/// An exception that a living rank printed may be one that it handled.
bool is_doubtful(const GroupEvidence& group, const RankOutcome& outcome) {
  const RankEvidence& rank = rank_of(group, outcome);
  return !rank.failing() && !rank.launcher_failed && outcome.weight != Weight::proven;
}

const RankOutcome* find_cause(const GroupEvidence& group, const RankOutcomes& outcomes) {
  const auto lateness = [&](const RankOutcome& outcome) {
    return std::tuple(outcome.clue != Clue::hardware_fault, is_doubtful(group, outcome),
                      outcome.at_s + kHeadStartS * static_cast<int>(outcome.weight));
  };
  const RankOutcome* cause = nullptr;
  for (const RankOutcome& outcome : outcomes) {
    if (!outcome.victim() && (cause == nullptr || lateness(outcome) < lateness(*cause))) {
      cause = &outcome;
    }
  }
  return cause;
}

std::vector<int> victims_among(const RankOutcomes& outcomes) {
  std::vector<int> ranks;
  for (const RankOutcome& outcome : outcomes) {
    if (outcome.victim()) ranks.push_back(outcome.rank);
  }
  return ranks;
}

/// The hint for a cause with no known remedy.
std::string where_to_look(const GroupEvidence& group, const RankOutcome& cause) {
  if (!group.from_log) return fmt::format("read rank{}.log", cause.rank);
  if (cause.weight != Weight::unexplained)
    return "no remedy is known for this: read the log above that line";
  return "it ended without a traceback, as after sys.exit, whose message would be among its last "
         "lines. With torchrun --tee 3 or srun --label, each line names its rank";
}

Verdict blame(const GroupEvidence& group, const RankOutcomes& outcomes, const RankOutcome& cause) {
  const auto alike = std::ranges::count_if(outcomes, [&](const RankOutcome& other) {
    return other.kind == cause.kind && (!cause.spreads || other.at_s < cause.at_s + kAtOnceS);
  });
  const bool everyone = !cause.kind.empty() && alike > 1 && alike == std::ssize(group.ranks);
  Verdict verdict{cause.status, "", {.evidence = cause.lines, .hint = cause.hint}};
  if (everyone) {
    verdict.error = "every rank" + cause.summary;
  } else if (cause.summary.starts_with(": rank ") || !cause.blames_rank) {
    verdict.error = cause.summary.substr(2);
  } else {
    verdict.error = said_of(group, cause.rank, cause.summary);
  }
  if (cause.blames_rank && !everyone) verdict.failure.rank = cause.rank;
  if (verdict.failure.hint.empty()) verdict.failure.hint = where_to_look(group, cause);
  if (const std::vector<int> victims = victims_among(outcomes); !victims.empty()) {
    verdict.failure.evidence.push_back(name_ranks(group, victims) +
                                       " only lost a peer or waited for one");
  }
  return verdict;
}

/// The victims. But if all ranks timed out save one, which then found its peers gone, that one is
/// the rank that they had waited for.
std::vector<int> without_latecomer(const GroupEvidence& group, const RankOutcomes& outcomes) {
  std::vector<int> victims = victims_among(outcomes);
  const RankOutcome& first = *std::ranges::min_element(outcomes, {}, &RankOutcome::at_s);
  const auto late = std::ranges::find(outcomes, Weight::peer_lost, &RankOutcome::weight);
  if (victims.size() == group.ranks.size() && victims.size() > 2 &&
      std::ranges::count(outcomes, Weight::peer_lost, &RankOutcome::weight) == 1 &&
      late->at_s > first.at_s) {
    std::erase(victims, late->rank);
  }
  return victims;
}

/// Every outcome is a victim's, so the cause left no word.
Verdict explain_victims(const GroupEvidence& group, const RankOutcomes& outcomes) {
  const RankOutcome& first = *std::ranges::min_element(outcomes, {}, &RankOutcome::at_s);
  const std::vector<int> victims = victims_among(outcomes);
  // A rank that gives up waiting takes its connections with it, at nearly the same moment.
  const auto waiter = std::ranges::find_if(outcomes, [&](const RankOutcome& outcome) {
    return outcome.weight == Weight::waited && outcome.at_s < first.at_s + kAtOnceS;
  });
  if (waiter != outcomes.end()) {
    Verdict verdict = explain_stall(group, without_latecomer(group, outcomes));
    verdict.failure.evidence.push_back(waiter->lines.front());
    const auto advised = std::ranges::find_if(outcomes, [](const RankOutcome& outcome) {
      return outcome.clue == Clue::waited && !outcome.hint.empty();
    });
    if (advised != outcomes.end())
      verdict.failure.hint = advised->hint + "; " + verdict.failure.hint;
    return verdict;
  }
  // Also after its victims: a program closes its connections well before it has exited.
  std::vector<int> left;
  for (int number = 0; number < std::ssize(group.ranks); ++number) {
    const auto& exit = group.ranks.at(static_cast<std::size_t>(number)).exit;
    if (exit && !std::ranges::binary_search(victims, number)) {
      left.push_back(number);
    }
  }
  Verdict verdict{Status::nccl_crash, "", {.evidence = first.lines}};
  if (left.empty()) {
    verdict.error = fmt::format("{} lost a connection, and no rank shows a cause{}",
                                name_ranks(group, victims), first.summary);
    verdict.failure.hint = "that leaves the network: retry, and if it recurs set NCCL_DEBUG=INFO";
    return verdict;
  }
  verdict.status = Status::crash;
  verdict.error = name_ranks(group, left) + " exited with code 0 while others still needed it";
  if (left.size() == 1) verdict.failure.rank = left.front();
  verdict.failure.hint = "every rank must make the same collective calls, and end with a barrier";
  return verdict;
}

/// Losses are averaged over ranks, or logged by one, so this names no rank.
std::optional<Verdict> from_loss(const GroupEvidence& group) {
  Verdict verdict{Status::diverged, "", {.hint = std::string(kDivergedHint)}};
  for (std::size_t number = 0; number < group.ranks.size(); ++number) {
    const RankEvidence& rank = group.ranks[number];
    const auto& printed = rank.output.losses().bad_loss();
    const Finding* gradients = rank.output.losses().bad_gradients();
    LineOrigin origin;
    if (rank.bad_loss_step) {
      verdict.error = fmt::format("the loss is not finite at step {}", *rank.bad_loss_step);
      verdict.failure.step = rank.bad_loss_step;
    } else if (printed) {
      verdict.error = "the loss is not finite: " + printed->line;
      origin = printed->origin;
    } else if (gradients != nullptr) {
      verdict.error = "the gradient norm stays not finite: " + gradients->line;
      verdict.failure.hint = kBadGradientsHint;
      origin = gradients->origin;
    } else {
      continue;
    }
    verdict.failure.evidence = {said_of(group, number, ": " + origin.cite(verdict.error))};
    return verdict;
  }
  return std::nullopt;
}

bool was_terminated(const GroupEvidence& group, const RankOutcome& outcome) {
  const auto& exit = rank_of(group, outcome).exit;
  return exit && fatal_signal(*exit) == SIGTERM;
}

/// Whether a rank had failed by itself before the scheduler's notice, which then only followed.
bool failed_before(const GroupEvidence& group, const RankOutcomes& outcomes,
                   const Finding& notice) {
  return std::ranges::any_of(outcomes, [&](const RankOutcome& outcome) {
    if (outcome.at_s >= notice.at_s) return false;
    if (outcome.weight <= Weight::likely) return !is_doubtful(group, outcome);
    // The signal or the loss of a node reaches some ranks before the notice is printed.
    const auto& exit = rank_of(group, outcome).exit;
    if (notice.clue == Clue::taken_away || was_terminated(group, outcome)) return false;
    if (outcome.weight == Weight::connection || outcome.weight == Weight::waited) return true;
    return exit && exit->at_s < notice.at_s && outcome.clue != Clue::vague_crash;
  });
}

/// The scheduler's notice that it has ended the job. If the job had failed by then, there is none,
/// and the outcomes that came of the notice are dropped.
const Finding* take_notice(const GroupEvidence& group, RankOutcomes& outcomes) {
  for (const Clue clue : {Clue::time_limit, Clue::taken_away, Clue::cancelled}) {
    const Finding* notice = find_anywhere(group, clue);
    if (notice == nullptr) continue;
    if (!failed_before(group, outcomes, *notice)) return notice;
    std::erase_if(outcomes, [&](const RankOutcome& outcome) {
      return outcome.at_s >= notice->at_s ||
             (outcome.weight == Weight::unexplained && was_terminated(group, outcome));
    });
    break;
  }
  return nullptr;
}

/// What was done to the job as a whole. The ranks' deaths then follow from it.
std::optional<Verdict> from_outside(const GroupEvidence& group, const Finding* ending,
                                    const RankOutcome* cause) {
  const auto quoting = [&](Status status, const Finding& notice) {
    Verdict verdict{status,
                    notice.line,
                    {.evidence = {notice.cited()}, .hint = std::string(notice.signature->hint)}};
    if (!notice.details.peer.empty()) verdict.failure.host = notice.details.peer;
    if (group.trouble && !group.trouble->host.empty()) verdict.failure.host = group.trouble->host;
    return verdict;
  };
  if (ending != nullptr && ending->clue == Clue::time_limit)
    return quoting(Status::timeout, *ending);
  if (cause != nullptr && cause->weight == Weight::proven) return std::nullopt;
  if (const Finding* notice = find_anywhere(group, Clue::oom_killer))
    return quoting(Status::oom, *notice);
  if (const auto& trouble = group.trouble) {
    if (cause != nullptr && cause->weight == Weight::likely &&
        cause->at_s < trouble->at_s - kHeadStartS) {
      return std::nullopt;
    }
    Verdict verdict{Status::crash,
                    trouble->message,
                    {.evidence = group.launcher.last_lines(), .hint = trouble->hint}};
    verdict.failure.evidence.push_back(trouble->message);
    if (!trouble->host.empty()) verdict.failure.host = trouble->host;
    return verdict;
  }
  return ending != nullptr ? std::optional(quoting(Status::crash, *ending)) : std::nullopt;
}

Verdict decide(const GroupEvidence& group) {
  const bool all_clean = std::ranges::all_of(
      group.ranks, [](const RankEvidence& rank) { return rank.exit && !rank.failing(); });
  const std::optional<Verdict> diverged = group.has_real_loss ? from_loss(group) : std::nullopt;
  if (all_clean || group.finished) return diverged.value_or(Verdict{});

  RankOutcomes outcomes = gather(group);
  const Finding* ending = take_notice(group, outcomes);
  const RankOutcome* cause = find_cause(group, outcomes);
  if (auto verdict = from_outside(group, ending, cause)) return *verdict;
  if (diverged && (cause == nullptr || cause->weight == Weight::unexplained)) return *diverged;
  if (cause == nullptr || cause->clue == Clue::mismatch) {
    if (auto verdict = from_mismatch(group, outcomes)) return *verdict;
  }
  if (cause == nullptr || cause->weight == Weight::connection) {
    if (auto verdict = from_failed_link(group, outcomes)) return *verdict;
  }
  if (cause != nullptr) return blame(group, outcomes, *cause);
  if (!outcomes.empty()) return explain_victims(group, outcomes);
  return group.from_log ? Verdict{} : explain_stall(group, {});
}

double patience_s(const GroupEvidence& group) {
  const RankOutcomes outcomes = gather(group);
  const RankOutcome* cause = find_cause(group, outcomes);
  if (cause == nullptr) return kSettleUnknownS;
  const RankEvidence& rank = rank_of(group, *cause);
  const bool confirmed = std::ranges::any_of(
      group.ranks, [](const RankEvidence& other) { return other.error && other.error->victim; });
  if (cause->weight == Weight::proven && rank.error) return kSettleCertainS;
  if (confirmed && (rank.error || cause->weight <= Weight::likely)) return kSettleCertainS;
  return rank.error || cause->weight <= Weight::likely ? kSettleLikelyS : kSettleUnknownS;
}

}  // namespace

Verdict judge(const GroupEvidence& group) {
  Verdict verdict = decide(group);
  if (verdict.status == Status::ok) return verdict;
  Failure& failure = verdict.failure;
  const auto step_of = [](const RankEvidence& rank) { return rank.progress.step; };
  const RankEvidence& rank = failure.rank ? group.ranks.at(static_cast<std::size_t>(*failure.rank))
                                          : *std::ranges::min_element(group.ranks, {}, step_of);
  if (failure.rank && !rank.host.empty()) failure.host = rank.host;
  if (!rank.progress.phase.empty()) failure.phase = rank.progress.phase;
  if (!failure.step && rank.progress.step >= 0) failure.step = rank.progress.step;
  return verdict;
}

std::optional<std::string> failure_after_finishing(const GroupEvidence& group) {
  if (!group.finished || std::ranges::none_of(group.ranks, &RankEvidence::failing))
    return std::nullopt;
  GroupEvidence unfinished = group;
  unfinished.finished = false;
  return "after the timed steps, " + judge(unfinished).error;
}

std::optional<double> settled_at_s(const GroupEvidence& group) {
  std::optional<double> failed_s;
  std::optional<double> stuck_s;
  const auto keep_earliest = [](std::optional<double>& kept, double time_s) {
    kept = std::min(kept.value_or(time_s), time_s);
  };
  if (group.trouble) keep_earliest(failed_s, group.trouble->at_s);
  for (const RankEvidence& rank : group.ranks) {
    if (rank.error) keep_earliest(failed_s, rank.error_s);
    if (rank.exit && !rank.exit->clean()) keep_earliest(failed_s, rank.exit->at_s);
    if (rank.output.uncaught()) keep_earliest(stuck_s, rank.output.last_output_s() + kTeardownS);
  }
  return failed_s ? *failed_s + patience_s(group) : stuck_s;
}

}  // namespace parorch
