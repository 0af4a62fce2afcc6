#include "orchestrator/diagnose/log_reader.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <boost/unordered/unordered_flat_map.hpp>
#include <tuple>
#include <unordered_map>

#include "common/base/error.hpp"
#include "common/base/file_kind.hpp"
#include "common/base/parse_number.hpp"
#include "common/base/terminal.hpp"
#include "orchestrator/diagnose/launcher_lines.hpp"
#include "orchestrator/diagnose/prefix.hpp"
#include "orchestrator/input/input_file.hpp"

namespace parorch::diagnose {
namespace {

/// The classifier weighs seconds, and a log gives only an order. So all of it passes in an instant:
/// in one file by its lines, and across files by their timestamps first.
constexpr double kInstantPerLineS = 1e-16;
constexpr double kInstantPerSecondS = 1e-9;
/// Other ranks may print this many steps after one has died, from their buffers.
constexpr std::size_t kLateSteps = 100;
constexpr std::int64_t kMostQuotedLines = 400;
/// An error this near its file's end stands, whatever another file says.
constexpr std::int64_t kTailLines = 10;

void overlay(Identity& who, const Identity& more) {
  if (!more.host.empty()) who.host = more.host;
  for (const auto field : {&Identity::rank, &Identity::local_rank, &Identity::pid}) {
    if (more.*field >= 0) who.*field = more.*field;
  }
}

Identity node_of(const Identity& who) {
  return {.node = who.node, .host = who.node == who.host ? who.host : "", .task = who.task};
}

/// The N of "[Rank N] Watchdog ...". It counts within a process group, which is named if there are
/// several.
int watchdog_rank(std::string_view line, bool ranks_have_prefixes) {
  if (!line.starts_with("[E") && !line.starts_with("[F") && !line.starts_with("  what():"))
    return kUnknown;
  const std::size_t at = line.find("Rank ");
  const bool in_world = line.find("(default_pg) Rank ") != std::string_view::npos;
  if (at == std::string_view::npos || (!in_world && ranks_have_prefixes)) return kUnknown;
  const int rank = leading_number(line.substr(at + 5), kUnknown);
  return rank < kMostRanks ? rank : kUnknown;
}

class FileReader {
 public:
  FileReader(const LogFile& file, bool alone, JobLog& job)
      : file_(file), alone_(alone), job_(job), first_source_(job.sources.size()) {}

  void feed(std::string_view bytes) { splitter_.feed(bytes, sink_); }

  /// Forgets the errors that the job went on from.
  void finish() {
    splitter_.flush(sink_);
    const std::int64_t last_step = steps_.empty() ? 0 : steps_.back();
    const bool later_cause = any_finding([&](const Finding& finding) {
      return finding.origin.number > last_step &&
             !is_one_of(finding.clue, {Clue::vague_crash, Clue::peer_lost});
    });
    const bool exited = std::ranges::any_of(job_.mentions, [&](const auto& entry) {
      const Mention& mention = entry.second;
      return mention.exit && mention.exit->code != 0 && mention.exit_origin.file == file_.name;
    });
    for_each_source([&](Source& source) {
      if (source.output.uncaught()) return;
      const Finding* root = source.output.root_finding();
      const bool ended_it = exited && !later_cause && root != nullptr && root->ends_traceback;
      source.output.forget_above(ended_it && !steps_.empty() ? early_step() : last_step);
    });
    // A job goes on printing while it is being ended, but not to its own end.
    scheduler_.forget_above(
        finished_at_ > last_failure_ && steps_since_failure_ > kLateSteps ? finished_at_ : 0);
    job_.scheduler.merge(scheduler_);
    job_.finished = job_.finished || finished_at_ > 0;
  }

  [[nodiscard]] bool shows_the_end() const { return finished_at_ > 0; }
  [[nodiscard]] bool empty() const { return !has_text_; }
  [[nodiscard]] std::int64_t lines() const { return origin_.number; }

 private:
  /// Whose lines are quoted by another process, or continue without a prefix.
  struct Quoting {
    Identity who;
    std::int64_t lines_left = 0;
    bool indented = false;
  };
  struct NodeState {
    Identity summary;
    Quoting quoting;
    Source* last_error = nullptr;
    bool after_last_error = false;
  };
  using SourceKey = std::tuple<int, int, int, int, std::string>;

  template <class Action>
  void for_each_source(Action action) {
    std::for_each(job_.sources.begin() + static_cast<std::ptrdiff_t>(first_source_),
                  job_.sources.end(), action);
  }

  template <class Test>
  bool any_finding(Test test) {
    bool any = false;
    for_each_source(
        [&](Source& source) { any = any || std::ranges::any_of(source.output.findings(), test); });
    return any;
  }

  [[nodiscard]] std::int64_t early_step() const {
    return steps_.size() < kLateSteps ? 0 : steps_.front();
  }

  Source& source_of(const Identity& who) {
    const bool by_local = who.local_rank >= 0 && who.pid < 0;
    Source*& source =
        sources_[{who.task, by_local ? kUnknown : who.rank, who.local_rank, who.pid, who.host}];
    // Without labels, the same local rank of several nodes differs only in PyTorch's prefix.
    if (source != nullptr && by_local && who.rank >= 0 && source->who.rank >= 0 &&
        source->who.rank != who.rank) {
      source->who.local_rank = kUnknown;
      Identity global = who;
      global.local_rank = kUnknown;
      return source_of(global);
    }
    if (source == nullptr) source = &job_.sources.emplace_back(Source{.who = who});
    if (who.rank >= 0) source->who.rank = who.rank;
    return *source;
  }

  /// What follows a carriage return has no prefix of its own.
  void identify(const Prefix& prefix, bool same_line) {
    if (!same_line) launched_as_ = file_.owner;
    speaker_ = launched_as_;
    if (!prefix.host.empty()) speaker_.host = short_host_name(prefix.host);
    if (prefix.host_is_node) speaker_.node = speaker_.host;
    if (prefix.task >= 0) {
      speaker_.task = prefix.task;
      speaker_.node = task_node(prefix.task);
    }
    if (prefix.mpi_rank >= 0) speaker_.rank = prefix.mpi_rank;
    if (prefix.local_rank >= 0) speaker_.local_rank = prefix.local_rank;
    if (prefix.pid >= 0) speaker_.pid = prefix.pid;
    speaker_.device = prefix.device;
    if (prefix.device < 0) launched_as_ = speaker_;
    if (prefix.rank >= 0) speaker_.rank = prefix.rank;
    job_.has_launchers = job_.has_launchers || prefix.local_rank >= 0;
    ranks_have_prefixes_ = ranks_have_prefixes_ || prefix.rank >= 0;
    if (prefix.time_s && !alone_) stamp_s_ = std::max(stamp_s_, *prefix.time_s);
  }

  void read_line(std::string_view line) {
    const bool same_line = origin_.number == splitter_.line_number();
    origin_ = {file_.name, splitter_.line_number()};
    identify(prefixes_.read(line), same_line);
    // Whoever prints next goes on where a progress bar ends.
    const std::size_t bar = progress_bar_length(line);
    read_text(bar > 0 ? line.substr(0, bar) : line);
    if (bar > 0 && bar < line.size()) read_line(line.substr(bar));
  }

  void read_text(std::string_view line) {
    if (line.find_first_not_of(" \t") == std::string_view::npos) return;
    has_text_ = true;
    // Once the training is over, a thread's failure ends nothing.
    if (finished_at_ > 0 && line.starts_with("Exception in thread")) line = "Exception ignored";
    now_s_ = stamp_s_ * kInstantPerSecondS + static_cast<double>(origin_.number) * kInstantPerLineS;
    if (const auto told = read_launcher_line(line); told && !note(*told, line)) return;
    if (speaker_.is_one()) return give(source_of(speaker_), line);
    give_unnamed(line);
  }

  /// False if it continues nothing.
  bool give_as_continued(NodeState& node, std::string_view line) {
    Quoting& quoting = node.quoting;
    if (quoting.indented && !line.starts_with("  ")) quoting.lines_left = 0;
    if (quoting.lines_left > 0) {
      --quoting.lines_left;
      give(source_of(quoting.who), line.substr(quoting.indented ? 2 : 0));
      return true;
    }
    // A watchdog's message has several lines, and only the first has the prefix.
    const bool continues = std::exchange(node.after_last_error, line.starts_with("Last error:")) ||
                           line.starts_with("Last error:") || line.starts_with("nccl");
    if (!continues) node.last_error = nullptr;
    if (node.last_error == nullptr) return false;
    give(*node.last_error, line);
    return true;
  }

  void give_unnamed(std::string_view line) {
    const auto node = nodes_.empty() ? nodes_.end() : nodes_.find(speaker_.node);
    if (node != nodes_.end() && give_as_continued(node->second, line)) return;
    speaker_.rank = watchdog_rank(line, ranks_have_prefixes_);
    give(source_of(speaker_), line);
  }

  void give(Source& source, std::string_view line) {
    OutputReader& output = source.output;
    if (!output.findings().empty() && !output.uncaught()) output.forget_above(early_step());
    if (output.read_saved(line, now_s_, origin_)) note_step();
    follow_bar(line);
    if (output.findings().empty() || output.findings().back().origin.number != origin_.number)
      return;
    job_.deduplicated =
        job_.deduplicated || line.find("x across cluster]") != std::string_view::npos;
    if (output.findings().back().ends_traceback) last_raised_ = origin_.number;
    if (source.who.rank >= 0) nodes_[speaker_.node].last_error = &source;
  }

  /// A bar is drawn once more after an exception, so a move counts when the next has come.
  void follow_bar(std::string_view line) {
    const std::string_view bar = line.substr(0, progress_bar_length(line));
    const std::size_t count = bar.rfind("| ");
    if (count == std::string_view::npos) return;
    const auto done = leading_number<std::int64_t>(bar.substr(count + 2), 0);
    const std::int64_t before = std::exchange(bar_done_, done);
    if (done <= before) return;
    if (const std::int64_t moved = std::exchange(bar_moved_at_, origin_.number); moved > 0) {
      if (steps_.empty() || steps_.back() < moved) remember_step(moved);
    }
  }

  void remember_step(std::int64_t line) {
    if (steps_.size() == kLateSteps) steps_.pop_front();
    steps_.push_back(line);
  }

  /// A batch script may echo that it has finished whatever became of the program.
  void note_finish(bool exited_with_0) {
    const std::int64_t last_step = steps_.empty() ? 0 : steps_.back();
    const bool just_raised =
        last_raised_ > last_step && origin_.number - last_raised_ <= kTailLines;
    if (last_failure_ > last_step || (just_raised && !exited_with_0)) return;
    remember_step(finished_at_ = origin_.number);
  }

  void note_step() {
    remember_step(origin_.number);
    if (last_failure_ == 0) return;
    // torchrun starts its ranks again without a word.
    const bool goes_on = ++steps_since_failure_ > 2 * sources_.size() + 5 && may_restart_;
    if (goes_on || started_at_ > last_failure_) forget_attempt();
  }

  void forget_attempt() {
    const std::int64_t end = std::exchange(last_failure_, 0) + 1;
    for_each_source(
        [&](Source& source) { source.output.forget_above(std::max(end, started_at_)); });
    scheduler_.forget_above(end);
    std::erase_if(job_.mentions, [&](const auto& entry) {
      return entry.second.stopped || entry.second.exit_origin.file == file_.name;
    });
    if (std::exchange(restarted_, true)) job_.notes.pop_back();
    job_.notes.push_back(
        fmt::format("the job had ended by {}:{}, and then ran again; only that last run is judged",
                    file_.name, end - 1));
  }

  Mention& mention(const Identity& who, const LauncherLine& told, std::string_view line) {
    Mention& mention = job_.mentions[who];
    if (!told.exit || mention.exit) return mention;
    mention.exit = told.exit;
    mention.exit->at_s = now_s_;
    mention.exit->report = origin_.cite(quotable(line));
    mention.exit_origin = origin_;
    const auto unnamed =
        sources_.find({speaker_.task, kUnknown, kUnknown, kUnknown, speaker_.host});
    if (unnamed != sources_.end() && mention.exit->code != 0)
      mention.exit->unnamed_lines = unnamed->second->output.last_lines();
    if (!told.exit->clean()) note_failure(told.kind == LineKind::spawned);
    return mention;
  }

  void note_failure(bool may_restart) {
    last_failure_ = origin_.number;
    steps_since_failure_ = 0;
    may_restart_ = may_restart;
  }

  void note_node_ranks(Identity who, const LauncherLine& told) {
    if (std::int64_t{told.nodes} * told.size > kMostRanks || told.node_rank >= told.nodes) return;
    job_.world_size = std::max(job_.world_size, told.nodes * told.size);
    for (who.local_rank = 0; who.local_rank < told.size; ++who.local_rank) {
      who.rank = told.node_rank * told.size + who.local_rank;
      job_.mentions[who];
    }
  }

  void note_scheduler(const Identity& who, const LauncherLine& told, std::string_view line) {
    scheduler_.read_saved(line, now_s_, origin_);
    if (told.exit && told.tasks.empty()) mention(who, told, line);
    const auto& findings = scheduler_.findings();
    if (!findings.empty() && findings.back().origin.number == origin_.number) note_failure(false);
  }

  /// True if the line is also its speaker's output.
  bool note(const LauncherLine& told, std::string_view line) {
    job_.has_launchers = job_.has_launchers || told.from_launcher;
    Identity who = node_of(speaker_);
    overlay(who, told.who);
    switch (told.kind) {
      case LineKind::noise:
        return false;
      case LineKind::mention:
        job_.world_size = std::max(job_.world_size, told.size);
        if (told.tasks.empty()) {
          mention(who, told, line);
        } else {
          note_scheduler(who, told, line);
        }
        for (const int task : told.tasks)
          mention({.node = task_node(task), .host = who.host, .task = task}, told, line);
        return false;
      case LineKind::spawned:
        mention(who, told, line).spawned = true;
        return false;
      case LineKind::stopped:
        job_.mentions[who] = {.stopped = true, .spawned = true};
        return false;
      case LineKind::node_ranks:
        note_node_ranks(who, told);
        return false;
      case LineKind::summary_part:
        overlay(nodes_[who.node].summary, told.who);
        return false;
      case LineKind::summary_end: {
        NodeState& node = nodes_[who.node];
        overlay(who, std::exchange(node.summary, {}));
        mention(who, told, line);
        node.quoting = {.who = who};
        return false;
      }
      case LineKind::quoted_traceback:
      case LineKind::indented_traceback: {
        Quoting& quoting = nodes_[who.node].quoting;
        const bool indented = told.kind == LineKind::indented_traceback;
        quoting = {indented ? quoting.who : who, kMostQuotedLines, indented};
        mention(quoting.who, told, line);
        give(source_of(quoting.who), "Traceback (most recent call last):");
        return false;
      }
      case LineKind::on_behalf:
        give(source_of(who), line);
        return false;
      case LineKind::own_end:
        mention(speaker_, told, line);
        return true;
      case LineKind::scheduler:
        note_scheduler(who, told, line);
        return false;
      case LineKind::communicator:
        if (Source& source = source_of(speaker_); told.size > source.communicator_size) {
          source.communicator_rank = told.who.rank;
          source.communicator_size = told.size;
        }
        return false;
      case LineKind::address:
        if (!speaker_.host.empty()) job_.hosts_by_address[told.who.host] = speaker_.host;
        return false;
      case LineKind::world_size:
        job_.world_size = std::max(job_.world_size, told.size);
        return true;
      case LineKind::started:
        started_at_ = origin_.number;
        finished_at_ = 0;
        return true;
      case LineKind::finished:
        note_finish(told.exit.has_value());
        return true;
    }
    unreachable();
  }

  const LogFile& file_;
  bool alone_;
  JobLog& job_;
  std::size_t first_source_;
  LineSplitter splitter_;
  LineSplitter::Sink sink_ = [this](std::string_view line) { read_line(line); };
  PrefixReader prefixes_;
  boost::unordered_flat_map<SourceKey, Source*> sources_;
  std::unordered_map<std::string, NodeState> nodes_;
  OutputReader scheduler_;

  Identity launched_as_;  ///< By the prefixes that hold for the whole line.
  Identity speaker_;
  LineOrigin origin_;
  double stamp_s_ = 0;
  double now_s_ = 0;
  bool has_text_ = false;
  bool ranks_have_prefixes_ = false;

  std::deque<std::int64_t> steps_;  ///< The last lines that show progress.
  std::int64_t bar_done_ = 0;
  std::int64_t bar_moved_at_ = 0;
  std::int64_t started_at_ = 0;
  std::int64_t finished_at_ = 0;
  std::int64_t last_raised_ = 0;
  std::int64_t last_failure_ = 0;
  std::size_t steps_since_failure_ = 0;
  bool may_restart_ = false;
  bool restarted_ = false;
};

/// Rotating a log that is still being written leaves NULs at its start.
bool is_text(std::string_view head) {
  constexpr std::size_t kSampleBytes = 512;
  head = head.substr(std::min(head.size(), head.find_first_not_of('\0')), kSampleBytes);
  const auto controls = std::ranges::count_if(
      head, [](unsigned char byte) { return byte < '\a' || (byte > '\r' && byte < '\033'); });
  return controls <= std::ssize(head) / 32;
}

}  // namespace

JobLog read_logs(const std::vector<LogFile>& files) {
  JobLog job;
  std::map<std::string_view, std::int64_t> unfinished_lengths;
  bool has_text = false;
  for (const LogFile& file : files) {
    InputFile input(file.path);
    if (const auto kind = binary_kind(input.head()); kind || !is_text(input.head())) {
      if (file.in_folder) continue;
      throw InputError(fmt::format("{} is {}", file.name, kind.value_or("not text; name a log")));
    }
    FileReader reader(file, files.size() == 1, job);
    for (std::string block; !(block = input.next_block()).empty();) reader.feed(block);
    reader.finish();
    has_text = has_text || !reader.empty();
    if (!reader.shows_the_end()) unfinished_lengths[file.name] = reader.lines();
  }
  if (!has_text) {
    throw InputError(
        fmt::format("{} empty, so there is nothing to judge; sacct shows how a job ended",
                    files.size() == 1 ? files.front().name + " is" : "the logs are"));
  }
  const auto failed = [](const auto& entry) {
    return entry.second.exit && !entry.second.exit->clean();
  };
  if (std::ranges::any_of(job.mentions, failed)) return job;
  // Often only rank 0 prints its steps, and the others' files show no recovery.
  for (Source& source : job.sources) {
    if (!job.finished || source.output.findings().empty() || source.output.uncaught()) continue;
    const auto length = unfinished_lengths.find(source.output.findings().front().origin.file);
    if (length != unfinished_lengths.end()) source.output.forget_above(length->second - kTailLines);
  }
  return job;
}

}  // namespace parorch::diagnose
