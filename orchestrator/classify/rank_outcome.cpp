#include "orchestrator/classify/rank_outcome.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "common/base/terminal.hpp"
#include "common/base/words.hpp"

namespace parorch {
namespace {

constexpr std::size_t kMaxQuotedLines = 5;
constexpr std::size_t kMaxMessageBytes = 1000;
/// How long a living rank may go on printing after an error and still be stuck on it.
constexpr double kLastWordsS = 10;

struct SignalMeaning {
  int number;
  std::string_view name;
  Weight weight;
  std::string_view hint;
};

constexpr std::string_view kFromOutside = "a person, a scheduler or a launcher signalled it";
constexpr std::string_view kUnexplainedKill =
    "the log does not say who sent it. Most often it is the kernel, when host memory runs out: "
    "check dmesg on that host, or sacct for OUT_OF_MEMORY, and then ask for more (sbatch --mem)";
constexpr auto kSignals = std::to_array<SignalMeaning>({
    {SIGSEGV, "SIGSEGV", Weight::likely,
     "a bad memory access in native code: rerun with core dumps on (ulimit -c unlimited), or "
     "PYTHONFAULTHANDLER=1"},
    {SIGKILL, "SIGKILL", Weight::likely,
     "the kernel counted no OOM kill, so a person, a scheduler or a watchdog sent it: check dmesg"},
    {SIGBUS, "SIGBUS", Weight::likely, "/dev/shm may be full, or a mapped file has changed"},
    {SIGILL, "SIGILL", Weight::likely, "the program was built for a newer processor"},
    {SIGFPE, "SIGFPE", Weight::likely, "an integer division by zero: look for an empty shape"},
    {SIGXCPU, "SIGXCPU", Weight::likely, "it passed the limit on CPU time (ulimit -t)"},
    {SIGXFSZ, "SIGXFSZ", Weight::likely, "it passed the limit on file size (ulimit -f)"},
    {SIGABRT, "SIGABRT", Weight::unexplained, "it aborted itself: read the end of its log"},
    {SIGTERM, "SIGTERM", Weight::unexplained, kFromOutside},
    {SIGINT, "SIGINT", Weight::unexplained, kFromOutside},
    {SIGHUP, "SIGHUP", Weight::unexplained, kFromOutside},
    {SIGPIPE, "SIGPIPE", Weight::connection, "it wrote to a connection that had been closed"},
});

const SignalMeaning* meaning_of(int signal) {
  const auto* found = std::ranges::find(kSignals, signal, &SignalMeaning::number);
  return found == kSignals.end() ? nullptr : &*found;
}

std::string describe(const RankExit& exit) {
  const SignalMeaning* meaning = meaning_of(fatal_signal(exit));
  if (exit.signal == 0) {
    return fmt::format("exited with code {}{}", exit.code,
                       meaning != nullptr ? fmt::format(" ({})", meaning->name) : "");
  }
  return meaning != nullptr ? fmt::format("was killed by {}", meaning->name)
                            : fmt::format("was killed by signal {}", exit.signal);
}

/// Ranks word the same error with their own numbers.
std::string without_digits(std::string line) {
  std::erase_if(line, [](char c) { return c >= '0' && c <= '9'; });
  return line;
}

std::pair<Weight, Status> weigh(Clue clue) {
  switch (clue) {
    case Clue::hardware_fault:
    case Clue::device_fault:
      return {Weight::proven, Status::crash};
    case Clue::oom:
    case Clue::oom_retried:
      return {Weight::proven, Status::oom};
    case Clue::diverged:
      return {Weight::proven, Status::diverged};
    case Clue::exception:
    case Clue::mismatch:
      return {Weight::likely, Status::crash};
    case Clue::comm_own:
      return {Weight::likely, Status::nccl_crash};
    case Clue::link_down:
    case Clue::comm_link:
    case Clue::comm_vague:
      return {Weight::connection, Status::nccl_crash};
    case Clue::hung:
      return {Weight::connection, Status::timeout};
    case Clue::peer_lost:
      return {Weight::peer_lost, Status::nccl_crash};
    case Clue::waited:
    case Clue::alerted:
      return {Weight::waited, Status::timeout};
    case Clue::harmless:
    case Clue::oom_killer:
    case Clue::vague_crash:
    case Clue::time_limit:
    case Clue::taken_away:
    case Clue::cancelled:
    case Clue::link_changed:
      return {Weight::unexplained, Status::crash};
  }
  __builtin_unreachable();
}

RankOutcome from_error(const RankEvidence& rank, const protocol::Error& error) {
  RankOutcome outcome{.status = error.status == Status::ok ? Status::crash : error.status,
                      .at_s = rank.error_s,
                      .hint = quotable(error.hint, kMaxMessageBytes),
                      .blames_rank = !error.shared,
                      .lines = {quotable(error.message, kMaxMessageBytes)}};
  outcome.summary = ": " + outcome.lines.front();
  if (error.victim) {
    outcome.weight = error.status == Status::timeout ? Weight::waited : Weight::peer_lost;
  } else if (error.status == Status::nccl_crash || error.status == Status::timeout) {
    outcome.weight = Weight::connection;
  }
  // The table may know a remedy for the library message that it quotes.
  std::string lower = error.message.substr(0, kMaxMessageBytes);
  std::ranges::transform(lower, lower.begin(), [](unsigned char c) { return std::tolower(c); });
  const Signature* signature = match_signature(lower);
  if (outcome.hint.empty() && signature != nullptr) outcome.hint = signature->hint;
  return outcome;
}

RankOutcome from_finding(const OutputReader& output, const Finding& root) {
  const auto [weight, status] = weigh(root.clue);
  RankOutcome outcome{.weight = weight, .status = status, .at_s = root.at_s, .clue = root.clue};
  outcome.summary = ": " + root.line;
  outcome.kind = without_digits(root.line);
  outcome.spreads = is_one_of(root.clue, {Clue::hardware_fault, Clue::device_fault}) ||
                    weight == Weight::connection;
  if (root.signature != nullptr) {
    outcome.kind = root.signature->patterns;
    outcome.hint = root.signature->hint;
    outcome.blames_rank = root.signature->blames_rank;
  }
  outcome.lines = {root.cited()};
  std::vector<std::string_view> quoted = {root.line};
  for (const Finding& finding : output.findings()) {
    if (finding.traceback < root.traceback && finding.clue != Clue::waited) continue;
    // An exception that the table does not know may be wrapped in one whose remedy it does.
    if (outcome.hint.empty() && finding.signature != nullptr && finding.clue == root.clue)
      outcome.hint = finding.signature->hint;
    if (quoted.size() == kMaxQuotedLines || std::ranges::count(quoted, finding.line) > 0) continue;
    quoted.emplace_back(finding.line);
    outcome.lines.push_back(finding.cited());
  }
  if (!root.user_frame.empty()) outcome.lines.push_back("raised in " + quotable(root.user_frame));
  return outcome;
}

RankOutcome from_exit(const RankEvidence& rank, const RankExit& exit) {
  RankOutcome outcome{.weight = Weight::unexplained, .at_s = exit.at_s};
  outcome.summary = " " + describe(exit);
  outcome.lines = rank.output.last_lines();
  outcome.kind =
      outcome.summary + (outcome.lines.empty() ? "" : without_digits(outcome.lines.back()));
  outcome.spreads = outcome.lines.empty() || exit.signal != 0;
  if (const SignalMeaning* meaning = meaning_of(fatal_signal(exit))) {
    outcome.weight = meaning->weight;
    outcome.hint = meaning->hint;
  } else if (!outcome.lines.empty()) {
    outcome.summary += " after: " + outcome.lines.back();
  }
  return outcome;
}

/// SIGKILL alone proves nothing. With the kernel's count or Slurm's word it is the OOM killer's.
std::optional<RankOutcome> from_oom_killer(const GroupEvidence& group, const RankEvidence& rank) {
  if (!rank.exit || rank.exit->clean()) return std::nullopt;
  const Finding* root = rank.output.root_finding();
  const bool killed = fatal_signal(*rank.exit) == SIGKILL;
  const bool child_killed =
      root != nullptr && root->line.find("DataLoader worker") != std::string::npos;
  if (!killed && !child_killed) return std::nullopt;
  const Finding* notice = find_anywhere(group, Clue::oom_killer);
  if (!rank.oom_killed && notice == nullptr) return std::nullopt;
  return RankOutcome{
      .status = Status::oom,
      .at_s = rank.exit->at_s,
      .summary = killed ? " was killed by the kernel: the host ran out of memory"
                        : " lost a data loader worker: the host ran out of memory",
      .hint = std::string(match_signature("oom_kill event")->hint),
      .kind = "oom killer",
      .lines = {notice != nullptr ? notice->cited() : "the kernel's oom_kill count has risen"}};
}

/// Whether the rank is still in the trouble that it printed.
bool still_stands(const RankEvidence& rank, const Finding& root) {
  if (root.clue == Clue::alerted)
    return root.details.in_collective.value_or(false) || rank.failed();
  if (root.clue == Clue::oom_retried && !rank.failed()) return false;
  if (root.after_error == AfterError::continued || root.clue == Clue::oom_retried) {
    // An exit may still be the program's answer to the error. A hang or a fatal signal is news.
    if (!rank.exit) return false;
    const SignalMeaning* meaning = meaning_of(fatal_signal(*rank.exit));
    if (meaning != nullptr && meaning->weight == Weight::likely) return false;
  }
  if (rank.failed() || rank.output.uncaught()) return true;
  if (weigh(root.clue).first >= Weight::connection) return true;
  // Programs print exceptions that they handle, and go on.
  if (rank.exit && root.signature == nullptr) return false;
  return rank.output.last_output_s() - root.at_s < kLastWordsS;
}

/// A collective that a watchdog aborts leaves garbage, which all_gather_object takes for a size.
bool follows_timeout(const GroupEvidence& group, const Finding& root) {
  constexpr double kTogetherS = 0.25;
  if (!root.details.huge_allocation) return false;
  return std::ranges::any_of(group.ranks, [&](const RankEvidence& rank) {
    const Finding* timeout = rank.output.first(Clue::waited);
    return timeout != nullptr && timeout->at_s <= root.at_s + (group.from_log ? 0 : kTogetherS);
  });
}

std::optional<RankOutcome> choose_outcome(const GroupEvidence& group, const RankEvidence& rank) {
  if (rank.error) return from_error(rank, *rank.error);
  if (auto outcome = from_oom_killer(group, rank)) return outcome;
  std::optional<RankOutcome> printed;
  const Finding* root = rank.output.root_finding();
  if (root != nullptr && still_stands(rank, *root)) printed = from_finding(rank.output, *root);
  if (printed && follows_timeout(group, *root)) {
    printed->weight = Weight::waited;
    printed->status = Status::timeout;
    printed->clue = Clue::waited;
    printed->hint = "the huge allocation is not a real OOM: an aborted collective gave its size";
  }
  if (!rank.exit || rank.exit->clean()) return printed;
  // Libraries abort or fault on their way out of an error, but none sends itself SIGKILL.
  if (printed && (!printed->victim() || fatal_signal(*rank.exit) != SIGKILL)) return printed;
  RankOutcome outcome = from_exit(rank, *rank.exit);
  if (group.from_log && fatal_signal(*rank.exit) == SIGKILL) outcome.hint = kUnexplainedKill;
  return outcome;
}

}  // namespace

std::optional<RankOutcome> outcome_of(const GroupEvidence& group, int rank) {
  const RankEvidence& evidence = group.ranks.at(static_cast<std::size_t>(rank));
  std::optional<RankOutcome> outcome = choose_outcome(group, evidence);
  if (!outcome) return std::nullopt;
  outcome->rank = rank;
  for (std::string& line : outcome->lines) line = said_of(group, rank, ": " + line);
  if (evidence.exit) {
    const RankExit& exit = *evidence.exit;
    const bool news = !exit.report.empty() &&
                      (outcome->lines.empty() || !outcome->lines.front().ends_with(exit.report));
    outcome->lines.push_back(
        said_of(group, rank, " " + describe(exit) + (news ? ": " + exit.report : "")));
    // The message of sys.exit has no rank's prefix.
    if (outcome->lines.size() == 1 && outcome->weight == Weight::unexplained) {
      for (const std::string& line : exit.unnamed_lines)
        outcome->lines.push_back("before that, with no rank: " + line);
    }
  }
  return outcome;
}

std::optional<std::string> swallowed_oom(const GroupEvidence& group) {
  std::vector<int> ranks;
  std::string line;
  for (int rank = 0; rank < std::ssize(group.ranks); ++rank) {
    const Finding* root = group.ranks.at(static_cast<std::size_t>(rank)).output.root_finding();
    if (root == nullptr || root->clue != Clue::oom || root->after_error == AfterError::continued)
      continue;
    ranks.push_back(rank);
    line = root->line;
  }
  if (ranks.empty()) return std::nullopt;
  return fmt::format("{} ran out of memory and then exited with 0, so the work may not be done: {}",
                     name_ranks(group, ranks), line);
}

const Finding* find_anywhere(const GroupEvidence& group, Clue clue) {
  for (const RankEvidence& rank : group.ranks) {
    if (const Finding* finding = rank.output.first(clue)) return finding;
  }
  return group.launcher.first(clue);
}

int fatal_signal(const RankExit& exit) {
  constexpr int kShellOffset = 128;
  if (exit.signal != 0) return exit.signal;
  return meaning_of(exit.code - kShellOffset) != nullptr ? exit.code - kShellOffset : 0;
}

std::string name_ranks(const std::vector<int>& ascending) {
  std::string text = ascending.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0, last = 0; first < ascending.size(); first = ++last) {
    while (last + 1 < ascending.size() && ascending[last + 1] == ascending[last] + 1) ++last;
    text += fmt::format("{}{}", first > 0 ? ", " : "", ascending[first]);
    if (last > first) text += fmt::format("-{}", ascending[last]);
  }
  return text;
}

std::string name_ranks(const GroupEvidence& group, const std::vector<int>& ascending) {
  std::vector<int> numbered;
  std::vector<std::string> names;
  for (const int rank : ascending) {
    const std::string& name = group.ranks.at(static_cast<std::size_t>(rank)).name;
    if (name.empty()) {
      numbered.push_back(rank);
    } else if (std::ranges::count(names, name) == 0) {
      names.push_back(name);
    }
  }
  if (!numbered.empty()) names.insert(names.begin(), name_ranks(numbered));
  return joined(names, " and ");
}

std::string said_of(const GroupEvidence& group, int rank, const std::string& text) {
  const std::string name = name_ranks(group, {rank});
  return name == kUnnamedProcess && text.starts_with(": ") ? text.substr(2) : name + text;
}

}  // namespace parorch
