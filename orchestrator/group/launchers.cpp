#include "orchestrator/group/launchers.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/words.hpp"

namespace parorch {

Launchers::Launchers(const GroupSpec& spec)
    : processes_{.ranks = std::vector<RankEvidence>(static_cast<std::size_t>(spec.nodes))},
      size_settled_(spec.ranks_given) {
  for (std::size_t node = 0; node < processes_.ranks.size(); ++node)
    logs_.emplace_back(spec.log_dir / log_name(node));
}

std::string Launchers::log_name(std::size_t node) const {
  return processes_.ranks.size() == 1 ? "launcher.log" : fmt::format("launcher{}.log", node);
}

void Launchers::flush_logs() {
  for (RankLog& log : logs_) log.flush();
}

bool Launchers::may_resize_to(int ranks) const {
  constexpr int kMostRanks = 1 << 15;
  return !size_settled_ && ranks <= kMostRanks;
}

void Launchers::note_rank(const protocol::Hello& hello, const std::string& host,
                          GroupEvidence& group) {
  size_settled_ = size_settled_ || hello.world_size > 0;
  RankEvidence& rank = group.ranks.at(static_cast<std::size_t>(hello.rank));
  rank.host = host;
  if (hello.role != "supervisor") return;
  supervised_ = true;
  // A rank's shell script may run one Python after another.
  if (rank.wrapped_exit) rank.output = {};
  if (!rank.failed()) rank.exit.reset();
  rank.wrapped_exit.reset();
  rank.supervised = true;
}

double Launchers::moved_s() const {
  return std::ranges::max_element(processes_.ranks, {}, &RankEvidence::moved_s)->moved_s;
}

std::optional<double> Launchers::settled_at_s() const {
  const bool ended = std::ranges::any_of(processes_.ranks, &RankEvidence::failed);
  return ended || !supervised_ ? parorch::settled_at_s(processes_) : std::nullopt;
}

std::optional<int> Launchers::rank_named_by(std::size_t node, std::size_t ranks) const {
  const auto local = processes_.ranks.at(node).output.failed_local_rank();
  const auto first = static_cast<int>(node * (ranks / processes_.ranks.size()));
  return local ? std::optional(first + *local) : std::nullopt;
}

void Launchers::take_wrapped_exits(GroupEvidence& group) const {
  const auto failed = [](const RankEvidence& rank) {
    return rank.wrapped_exit && !rank.wrapped_exit->clean();
  };
  for (std::size_t node = 0; node < processes_.ranks.size(); ++node) {
    const auto named = rank_named_by(node, group.ranks.size());
    if (named && *named < std::ssize(group.ranks) && !failed(group.ranks[*named])) return;
  }
  for (RankEvidence& rank : group.ranks) {
    if (!rank.exit && failed(rank)) rank.exit = rank.wrapped_exit;
  }
}

Verdict Launchers::judge(GroupEvidence& group) {
  const bool all_clean = std::ranges::all_of(processes_.ranks, [](const RankEvidence& launcher) {
    return launcher.exit && launcher.exit->clean();
  });
  for (RankEvidence& rank : group.ranks) {
    if (all_clean && !rank.exit) rank.exit = RankExit{.at_s = group.now_s};
  }
  const bool launchers_failed = std::ranges::any_of(processes_.ranks, &RankEvidence::failed);
  if (launchers_failed) take_wrapped_exits(group);
  const bool ranks_tell = std::ranges::any_of(group.ranks, &RankEvidence::failing) ||
                          (supervised_ && !launchers_failed) || all_clean || group.finished;
  // Ranks that have all ended well do not make up for a launcher that hangs.
  if (Verdict verdict = parorch::judge(group); ranks_tell && verdict.status != Status::ok)
    return verdict;
  std::vector<RankEvidence> launchers = std::move(processes_.ranks);
  for (RankEvidence& launcher : launchers) launcher.output.flush();
  processes_ = group;
  processes_.ranks = std::move(launchers);
  return blame_launcher(group.ranks.size());
}

Verdict Launchers::blame_launcher(std::size_t ranks) {
  for (RankEvidence& launcher : processes_.ranks)
    launcher.name =
        processes_.ranks.size() == 1 ? "the launcher" : "the launcher on " + launcher.host;
  Verdict verdict = parorch::judge(processes_);
  Failure& failure = verdict.failure;
  const auto node = static_cast<std::size_t>(failure.rank.value_or(0));
  failure.rank = verdict.status == Status::ok ? std::nullopt : rank_named_by(node, ranks);
  if (failure.rank) verdict.error = fmt::format("rank {}, by {}", *failure.rank, verdict.error);
  if (failure.hint == fmt::format("read rank{}.log", node)) failure.hint = "read " + log_name(node);
  return verdict;
}

bool ranks_send_output(const GroupEvidence& group) {
  return std::ranges::any_of(group.ranks, [](const RankEvidence& rank) {
    return rank.supervised && !rank.exit && !rank.wrapped_exit;
  });
}

protocol::Error twice_the_same_rank(int rank) {
  return {.status = Status::invalid,
          .message = fmt::format("two processes train as rank {}", rank),
          .hint = "a command that starts its own ranks needs --launcher own, and runs one job",
          .shared = true};
}

protocol::Error wrong_size(const GroupSpec& spec, std::size_t ranks, int world_size) {
  return {.status = Status::invalid,
          .message = fmt::format("the command runs as {}, and ranks is {}",
                                 counted(world_size, "rank"), ranks),
          .hint = spec.own_launcher
                      ? "make the two agree; torchrun without --nproc-per-node follows ranks"
                      : "a command that starts its own ranks needs --launcher own",
          .shared = true};
}

}  // namespace parorch
