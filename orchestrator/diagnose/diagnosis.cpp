#include "orchestrator/diagnose/diagnosis.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <set>

#include "common/base/parse_number.hpp"
#include "common/base/terminal.hpp"
#include "orchestrator/classify/rank_outcome.hpp"
#include "orchestrator/diagnose/log_reader.hpp"
#include "orchestrator/diagnose/rank_map.hpp"

namespace parorch::diagnose {
namespace {

/// More of them add nothing, and each costs a look at every rank.
constexpr std::size_t kMostUnranked = 512;

/// Output or an exit that has no rank.
struct Unranked {
  Identity who;
  OutputReader output;
  std::optional<RankExit> exit;

  [[nodiscard]] const Finding& root() const {
    const Finding* root = output.root_finding();
    return root != nullptr ? *root : output.findings().front();
  }
  [[nodiscard]] bool is_victim() const {
    return is_one_of(root().clue, {Clue::peer_lost, Clue::waited, Clue::alerted});
  }
  /// A launcher's own exception, or an error that the program went on from.
  [[nodiscard]] bool is_weak() const {
    const Finding& first = root();
    if (first.clue == Clue::vague_crash)
      return first.signature != nullptr && first.signature->hint.empty();
    return first.after_error == AfterError::continued;
  }
};

bool is_same_error(const Finding& a, const Finding& b) {
  return a.signature != nullptr ? a.signature == b.signature : a.line == b.line;
}

/// An exit code or an abort says nothing without the lines before it.
bool is_plain(const RankExit& exit) {
  return !exit.clean() && (fatal_signal(exit) == 0 || fatal_signal(exit) == SIGABRT);
}

/// The GPU that PyTorch's report of a lack of memory names.
int gpu_named_in(const std::string& line) {
  for (const std::string_view lead : {". GPU ", "(GPU "}) {
    const std::size_t at = line.find(lead);
    if (at == std::string::npos) continue;
    const int gpu = leading_number(line.substr(at + lead.size()), kUnknown);
    if (gpu >= 0) return gpu;
  }
  return kUnknown;
}

/// Turns what the logs show into a group's evidence. What cannot be given to a rank is judged as a
/// further one, under another name.
class EvidenceBuilder {
 public:
  explicit EvidenceBuilder(JobLog& job) : job_(job), map_(job), size_(map_.size()) {
    group_.from_log = true;
    group_.launcher = job.scheduler;
    group_.hosts_by_address = job.hosts_by_address;
    group_.ranks.resize(static_cast<std::size_t>(size_));
    for (int rank = 0; rank < size_; ++rank) group_.ranks[rank].host = map_.host_of(rank);
    hidden_waiters_ = job.deduplicated;
    take_output();
    take_exits();
    place_unranked_output();
    place_unranked_exits();
  }

  Verdict verdict() {
    if (job_.finished && !failed_ && only_lost_peers()) group_.finished = true;
    if (group_.ranks.empty()) add_unranked({});
    group_.has_every_waiter = !hidden_waiters_ && (map_.knows_size() || size_ >= 3);
    Verdict verdict = judge(group_);
    if (verdict.status == Status::ok && !group_.finished && add_last_resort())
      verdict = judge(group_);
    if (verdict.failure.rank >= size_) verdict.failure.rank.reset();
    return verdict;
  }

  [[nodiscard]] bool shows_clean_exit() const {
    return std::ranges::any_of(job_.mentions, [](const auto& entry) {
      return entry.second.exit && entry.second.exit->clean();
    });
  }

 private:
  void take_output() {
    for (Source& source : job_.sources) {
      const Identity who = map_.complete(source.who);
      if (who.rank >= 0) {
        group_.ranks[who.rank].output.merge(source.output);
        continue;
      }
      if (source.output.losses().diverged() && !diverged_) diverged_ = source.output;
      if (!who.is_one() && (last_words_ == nullptr ||
                            last_words_->output.last_output_s() < source.output.last_output_s()))
        last_words_ = &source;
      if (source.output.findings().empty()) continue;
      for (OutputReader& part : who.is_one() ? std::vector{source.output} : source.output.split())
        outputs_.push_back({who, std::move(part)});
    }
    // Causes first, and of those the earliest.
    std::ranges::stable_sort(outputs_, {}, [](const Unranked& part) {
      return std::tuple(part.is_weak(), part.is_victim(), part.root().at_s);
    });
    if (outputs_.size() > kMostUnranked) outputs_.resize(kMostUnranked);
  }

  void take_exits() {
    std::set<int> stopped;
    for (const auto& [who, mention] : job_.mentions) {
      if (mention.stopped) stopped.insert(map_.complete(who).rank);
    }
    // Containers give the same pids on every node, so that may have been another rank.
    for (const auto& [who, mention] : job_.mentions) {
      if (mention.spawned && mention.exit) stopped.erase(map_.complete(who).rank);
    }
    const bool ranks_spoke = std::ranges::any_of(
        group_.ranks, [](const RankEvidence& rank) { return !rank.output.findings().empty(); });
    for (const auto& [named, mention] : job_.mentions) {
      if (!mention.exit) continue;
      const RankExit& exit = *mention.exit;
      Identity who = map_.complete(named);
      failed_ = failed_ || !exit.clean();
      if (!exit.clean() && (!first_exit_ || exit.at_s < first_exit_->exit->at_s))
        first_exit_ = {.who = who, .exit = exit};
      const int signal = fatal_signal(exit);
      const bool by_launcher =
          (who.rank >= 0 && stopped.contains(who.rank)) || was_cancelled_by(exit);
      if (signal == SIGTERM || (signal == SIGKILL && by_launcher)) continue;
      // Without labels, a task may be a Python that has started ranks of its own.
      const bool doubtful = who.rank >= 0 && !named.is_one() && ranks_spoke && is_plain(exit) &&
                            group_.ranks[who.rank].output.last_output_s() == 0;
      if (who.rank < 0 || doubtful) {
        if (!exit.clean() && exits_.size() < kMostUnranked)
          exits_.push_back({.who = who, .exit = exit});
      } else if (auto& own = group_.ranks[who.rank].exit; !own || tells_more(exit, *own)) {
        own = exit;
      }
    }
    // What a rank says of being stopped is no cause.
    for (const int rank : stopped) {
      const Finding* root = rank < 0 ? nullptr : group_.ranks[rank].output.root_finding();
      if (root != nullptr && root->clue == Clue::vague_crash) group_.ranks[rank].output = {};
    }
  }

  static bool tells_more(const RankExit& a, const RankExit& b) {
    return std::pair(is_plain(a), a.at_s) < std::pair(is_plain(b), b.at_s);
  }

  [[nodiscard]] bool was_cancelled_by(const RankExit& exit) const {
    return exit.report.find("Out Of Memory") == std::string::npos &&
           std::ranges::any_of(job_.scheduler.findings(), [&](const Finding& notice) {
             return notice.clue != Clue::oom_killer && notice.at_s < exit.at_s;
           });
  }

  /// The ranks that failed without a word under their own name.
  [[nodiscard]] std::vector<int> silent_beside(const Identity& who) const {
    std::vector<int> ranks = map_.ranks_beside(who);
    std::erase_if(ranks, [&](int rank) { return !silent_ranks_.contains(rank); });
    return ranks;
  }

  [[nodiscard]] std::vector<int> owners_of_cause(const Unranked& part) const {
    const Finding& root = part.root();
    if (root.clue == Clue::hardware_fault) {
      for (const int rank : map_.ranks_beside(part.who)) {
        if (group_.ranks[rank].output.first(Clue::device_fault) != nullptr) return {rank};
      }
    }
    if (part.who.is_one()) return {};
    std::vector<int> ranks = silent_beside(part.who);
    Identity on_gpu = part.who;
    on_gpu.local_rank = gpu_named_in(root.line);
    // GPU 0 is also what every rank calls its own where it sees no other.
    if (const int rank = map_.complete(on_gpu).rank;
        rank >= 0 && rank < size_ && (on_gpu.local_rank > 0 || ranks == std::vector{rank})) {
      return {rank};
    }
    const bool alone = std::ranges::all_of(outputs_, [&](const Unranked& other) {
      return other.who.node != part.who.node || other.is_weak() || other.who.is_one() ||
             (ranks.size() == 1 ? !other.is_victim() : is_same_error(other.root(), root));
    });
    return alone ? ranks : std::vector<int>();
  }

  [[nodiscard]] bool some_rank_has(const Finding& finding) const {
    return std::ranges::any_of(group_.ranks, [&](const RankEvidence& rank) {
      return std::ranges::any_of(rank.output.findings(),
                                 [&](const Finding& own) { return is_same_error(finding, own); });
    });
  }

  void place_unranked_output() {
    for (int rank = 0; rank < size_; ++rank) {
      const RankEvidence& each = group_.ranks[rank];
      if (each.exit && is_plain(*each.exit) && each.output.findings().empty())
        silent_ranks_.insert(rank);
    }
    bool has_cause = false;
    for (const Unranked& part : outputs_) {
      if (part.is_victim() ||
          (part.is_weak() && (has_cause || part.root().clue == Clue::vague_crash)))
        continue;
      const std::vector<int> owners = owners_of_cause(part);
      for (const int rank : owners) group_.ranks[rank].output.merge(part.output);
      if (part.is_weak()) continue;
      has_cause = true;
      if (owners.empty() && !some_rank_has(part.root())) add_unranked(part);
    }
    place_victims();
    if (diverged_) add_unranked({.output = *diverged_}).output.forget_above(INT64_MAX);
  }

  void place_victims() {
    const Unranked* unplaced = nullptr;
    for (const Unranked& part : outputs_) {
      if (!part.is_victim()) continue;
      for (const int rank : silent_beside(part.who)) {
        if (group_.ranks[rank].output.findings().empty())
          group_.ranks[rank].output.merge(part.output);
      }
      if (unplaced == nullptr && !some_rank_has(part.root())) unplaced = &part;
    }
    // Where only some ranks' output is kept, the others abort on the same timeout unheard.
    const Finding* timeout = find_anywhere(group_, Clue::waited);
    for (const int number : silent_ranks_) {
      RankEvidence& rank = group_.ranks[number];
      if (timeout == nullptr || !rank.output.findings().empty() || rank.exit->signal != SIGABRT)
        continue;
      rank.error = {.status = Status::timeout, .message = rank.exit->report, .victim = true};
      rank.error_s = std::max(rank.exit->at_s, timeout->at_s);
    }
    const auto heard = [](const RankEvidence& rank) {
      return rank.failed() || !rank.output.findings().empty();
    };
    if (unplaced == nullptr) return;
    hidden_waiters_ = hidden_waiters_ || unplaced->root().clue == Clue::waited;
    if (std::ranges::any_of(group_.ranks, heard)) return;
    group_.ranks.clear();
    size_ = 0;
    add_unranked(*unplaced);
  }

  void place_unranked_exits() {
    std::ranges::sort(exits_, {},
                      [](const Unranked& each) { return each.exit ? each.exit->at_s : 0; });
    bool placed = false;
    for (const Unranked& each : exits_) {
      std::vector<int> ranks = size_ > 0 ? map_.ranks_beside(each.who) : std::vector<int>();
      for (const int rank : ranks) group_.ranks[rank].launcher_failed = true;
      const auto has_exit = [&](int rank) { return group_.ranks[rank].failed(); };
      if (placed || is_plain(*each.exit) || std::ranges::any_of(ranks, has_exit)) continue;
      placed = true;
      std::erase_if(ranks, [&](int rank) { return !group_.ranks[rank].output.findings().empty(); });
      if (ranks.size() == 1 && map_.knows_size() && each.who.pid < 0) {
        group_.ranks[ranks.front()].exit = each.exit;
      } else {
        add_unranked(each);
      }
    }
  }

  RankEvidence& add_unranked(const Unranked& part) {
    const Identity& who = part.who;
    const std::string name = who.pid >= 0          ? fmt::format("process {}", who.pid)
                             : who.local_rank >= 0 ? fmt::format("local rank {}", who.local_rank)
                                                   : std::string(kUnnamedProcess);
    return group_.ranks.emplace_back(
        RankEvidence{.host = who.host,
                     .name = who.host.empty() ? name : name + " on " + who.host,
                     .output = part.output,
                     .exit = part.exit,
                     .launcher_failed = failed_});
  }

  /// For a job that has failed, and in which nothing shows why.
  bool add_last_resort() {
    const auto raised = std::ranges::find_if(
        outputs_, [](const Unranked& part) { return part.root().ends_traceback; });
    if (!first_exit_ && raised == outputs_.end()) return false;
    Unranked last = first_exit_ ? *first_exit_ : *raised;
    if (first_exit_ && last_words_ != nullptr) last.output = last_words_->output;
    add_unranked(last);
    return true;
  }

  /// As ranks do that end one after the other.
  [[nodiscard]] bool only_lost_peers() const {
    return group_.launcher.findings().empty() &&
           std::ranges::none_of(outputs_,
                                [](const Unranked& part) { return part.root().ends_traceback; }) &&
           std::ranges::all_of(group_.ranks, [](const RankEvidence& rank) {
             const Finding* root = rank.output.root_finding();
             return root == nullptr || (root->clue == Clue::peer_lost && !rank.output.uncaught());
           });
  }

  JobLog& job_;
  RankMap map_;
  int size_;  ///< The ranks from here on have only a name.
  GroupEvidence group_;
  std::vector<Unranked> outputs_;
  std::vector<Unranked> exits_;
  std::set<int> silent_ranks_;
  std::optional<Unranked> first_exit_;
  std::optional<OutputReader> diverged_;
  const Source* last_words_ = nullptr;
  bool failed_ = false;
  bool hidden_waiters_ = false;
};

}  // namespace

Diagnosis diagnose_logs(const std::vector<std::string>& paths) {
  const std::vector<LogFile> files = find_logs(paths);
  JobLog job = read_logs(files);
  EvidenceBuilder builder(job);
  Diagnosis diagnosis{builder.verdict(), std::move(job.notes)};
  if (diagnosis.verdict.status == Status::ok && !job.finished && !builder.shows_clean_exit()) {
    diagnosis.notes.emplace_back(
        "the log does not say that the job finished: it may still run, hang, or have been killed "
        "without a message. squeue and sacct tell which");
  }
  if (job.deduplicated && diagnosis.verdict.status != Status::ok) {
    diagnosis.notes.emplace_back(
        "Ray printed an error once for several ranks; RAY_DEDUP_LOGS=0 shows each rank's");
  }
  return diagnosis;
}

}  // namespace parorch::diagnose
