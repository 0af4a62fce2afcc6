#include "orchestrator/group/group.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <csignal>

#include "common/base/error.hpp"
#include "common/base/terminal.hpp"
#include "orchestrator/classify/rank_outcome.hpp"
#include "orchestrator/group/allocation.hpp"
#include "orchestrator/group/keeper_link.hpp"
#include "orchestrator/group/launchers.hpp"
#include "orchestrator/group/placement.hpp"
#include "orchestrator/group/rank_log.hpp"
#include "orchestrator/group/rank_messages.hpp"
#include "orchestrator/group/step_pattern.hpp"

namespace parorch {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double kTickS = 0.05;
constexpr int kTicksPerAppend = 10;
constexpr int kTicksPerRewrite = 100;
constexpr double kFailureGraceS = 0.3;  // From SIGTERM to SIGKILL.
constexpr double kInterruptGraceS = 1;
constexpr double kInterruptPatienceS = 2.2;
constexpr double kKeeperMarginS = 0.5;  // For a keeper to answer after its own patience is spent.
constexpr double kSlowStartFactor = 4;  // srun waits for prologs and a busy controller.
/// A scheduler signals the ranks a moment before the orchestrator, and that is no outcome.
constexpr double kAwaitInterruptS = 1.8;
constexpr double kAskSlurmPeriodS = 30;

/// Seconds since the start, less any time for which this process was suspended: after Ctrl-Z the
/// ranks' heartbeats are unread, not missing.
class GroupClock {
 public:
  double now_s() {
    const Clock::time_point previous = std::exchange(last_, Clock::now());
    return elapsed_s_ += std::min(1.0, std::chrono::duration<double>(last_ - previous).count());
  }
  [[nodiscard]] double wall_s() const {
    return std::chrono::duration<double>(Clock::now() - start_).count();
  }

 private:
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_ = start_;
  double elapsed_s_ = 0;
};

class Group : public RunningGroup, public std::enable_shared_from_this<Group> {
 public:
  Group(EventLoop& loop, GroupSpec spec, std::function<void(GroupOutcome)> on_done)
      : loop_(loop),
        spec_(std::move(spec)),
        on_done_(std::move(on_done)),
        placement_(place_group(spec_)),
        evidence_{.ranks = std::vector<RankEvidence>(static_cast<std::size_t>(spec_.ranks)),
                  .has_real_loss = spec_.has_real_loss},
        messages_(evidence_, spec_.job,
                  [this](ConnectionId id, const RankMessages::Line& line) {
                    link_->send(id.node, {FrameKind::data, id.number, *line});
                  }),
        nodes_(placement_.nodes.size()) {}

  void start() {
    if (spec_.ranks_launched()) {
      launchers_.emplace(spec_);
    } else {
      open_logs();
    }
    if (spec_.projected)
      evidence_.ranks.front().name = fmt::format("rank {}", spec_.projected->rank);
    if (spec_.goal) messages_.count_steps(counter_.emplace(*spec_.goal, evidence_));
    if (spec_.goal && !spec_.goal->pattern.empty()) step_reader_.emplace(spec_.goal->pattern);
    messages_.listen({[this](ConnectionId id, protocol::Hello& hello) { on_hello(id, hello); },
                      [this](std::size_t rank, OutputStream stream, std::string_view bytes) {
                        on_rank_output(rank, stream, bytes, false);
                      }});
    std::vector<std::string> names;
    for (Node& node : nodes_) names.push_back(node.host = placement_.nodes.at(names.size()).name);
    link_.emplace(loop_, placement_.keepers, names,
                  KeeperLink::Callbacks{
                      [this](std::size_t node, const Frame& frame) { on_frame(node, frame); },
                      [this](std::string_view bytes) {
                        evidence_.launcher.feed(OutputStream::err, bytes, now_s_);
                      },
                      [this](std::size_t node) { on_link_end(nodes_[node]); }});
    // The timer owns the group, which so runs to its end whether or not the caller keeps it.
    ticker_ = every(loop_, kTickS, [self = shared_from_this()] { self->tick(); });
  }

  void interrupt() override {
    if (!ticker_) return;
    advance_clock();
    interrupt_came_ = true;
    outcome_.interrupted = outcome_.interrupted || !all_exited() || signalled_s_ ||
                           std::ranges::any_of(evidence_.ranks, &RankEvidence::failed);
    stop(kInterruptGraceS, kInterruptPatienceS);
  }

  void stop_after_step() override {
    const auto trains = [](const RankEvidence& rank) { return rank.progress.step >= 0; };
    if (!ticker_ || give_up_s_ || std::ranges::none_of(evidence_.ranks, trains)) return interrupt();
    outcome_.interrupted = interrupt_came_ = true;
    messages_.ask_to_stop();
  }

  const RankReport& report(int rank) override { return messages_.report(rank); }

 private:
  struct Node {
    std::string host;
    std::string socket;  ///< Empty until the keeper is ready.
    int port = 0;
    double heard_s = 0;
    bool stopping = false;
    bool done = false;
  };

  void advance_clock() {
    now_s_ = clock_.now_s();
    if (!give_up_s_) evidence_.now_s = now_s_;
  }

  [[nodiscard]] bool all_exited() const {
    return exits_ == (launchers_ ? spec_.nodes : spec_.ranks);
  }

  void open_logs() {
    while (logs_.size() < evidence_.ranks.size())
      logs_.emplace_back(spec_.log_dir / fmt::format("rank{}.log", logs_.size()));
  }

  void on_frame(std::size_t index, const Frame& frame) {
    advance_clock();
    Node& node = nodes_[index];
    node.heard_s = now_s_;
    const ConnectionId connection{static_cast<int>(index), frame.channel};
    switch (frame.kind) {
      case FrameKind::ready:
        return on_ready(index, Json::parse(frame.payload));
      case FrameKind::bound:
        messages_.report(frame.channel).binding = Json::parse(frame.payload);
        return;
      case FrameKind::out:
      case FrameKind::err:
        return on_output(node, frame);
      case FrameKind::data:
        if (!node.stopping) messages_.receive(connection, frame.payload);
        return show_progress();
      case FrameKind::closed:
        if (!node.stopping) messages_.close(connection);
        return;
      case FrameKind::exited:
        return on_exit(frame.channel, Json::parse(frame.payload));
      case FrameKind::signalled:
        keeper_signalled_ = true;
        if (frame.channel != SIGTERM) return;
        signalled_s_ = signalled_s_.value_or(now_s_);
        return messages_.ask_to_stop();
      case FrameKind::stopping:
        node.stopping = true;
        return;
      case FrameKind::trouble:
        note_trouble(node,
                     fmt::format("cannot run ranks on {}: {}", node.host, quotable(frame.payload)),
                     frame.channel == 1
                         ? "the binding keys must suit every node; --bind auto alone always does"
                         : "the command and parorch must be at the same paths on every node");
        return stop(0, spec_.kill_timeout_s);
      case FrameKind::done:
        node.done = true;
        for (const Json news = Json::parse(frame.payload); const int pid : news.at("survivors")) {
          outcome_.survivors.push_back(pid);
        }
        return;
      case FrameKind::alive:
      case FrameKind::launch:
      case FrameKind::stop:
        return;
    }
  }

  void on_ready(std::size_t index, const Json& news) {
    Node& node = nodes_[index];
    if (node.host.empty()) node.host = news.at("host");
    node.socket = news.at("socket");
    node.port = news.at("port");
    const NodePlan& plan = placement_.nodes[index];
    for (int local = 0; local < plan.ranks; ++local) {
      evidence_.ranks.at(plan.first_rank + local).host = node.host;
    }
    if (launchers_) launchers_->evidence(index).host = node.host;
    if (give_up_s_ || std::ranges::count(nodes_, 0, &Node::port) > 0) return;
    launched_s_ = now_s_;
    for (std::size_t each = 0; each < nodes_.size(); ++each) {
      const std::string order = launch_order(spec_, placement_, each, nodes_.front().port);
      link_->send(each, {FrameKind::launch, 0, order});
    }
  }

  /// Ends the group for a reason that is no rank's fault.
  void refuse(protocol::Error error) {
    RankEvidence& first = evidence_.ranks.front();
    if (first.error) return;
    first.error = std::move(error);
    first.error_s = evidence_.now_s;
  }

  void on_hello(ConnectionId id, protocol::Hello& hello) {
    if (spec_.projected) {
      hello.rank = 0;
      return;
    }
    if (hello.world_size > 0 && hello.world_size != std::ssize(evidence_.ranks)) {
      if (launchers_ && launchers_->may_resize_to(hello.world_size)) {
        messages_.resize(hello.world_size);
      } else {
        refuse(wrong_size(spec_, evidence_.ranks.size(), hello.world_size));
      }
    }
    if (hello.role == "hook" && messages_.has_hook(hello.rank))
      refuse(twice_the_same_rank(hello.rank));
    if (!launchers_ || hello.rank < 0 || hello.rank >= std::ssize(evidence_.ranks)) return;
    launchers_->note_rank(hello, nodes_.at(id.node).host, evidence_);
    if (launchers_->supervised()) open_logs();
  }

  void on_output(const Node& node, const Frame& frame) {
    const OutputStream stream =
        frame.kind == FrameKind::out ? OutputStream::out : OutputStream::err;
    if (!launchers_) return on_rank_output(frame.channel, stream, frame.payload, node.stopping);
    launchers_->log(frame.channel).append(frame.payload);
    if (node.stopping) return;
    note_output(launchers_->evidence(frame.channel), stream, frame.payload);
    const std::size_t first = placement_.nodes.at(frame.channel).first_rank;
    if (!step_reader_ || first >= evidence_.ranks.size()) return;
    if (!ranks_gave_steps_ && !ranks_send_output(evidence_))
      read_steps(first, stream, frame.payload);
  }

  void on_rank_output(std::size_t rank, OutputStream stream, std::string_view bytes, bool late) {
    open_logs();
    logs_.at(rank).append(bytes);
    if (late) return;
    note_output(evidence_.ranks.at(rank), stream, bytes);
    const int steps_before = evidence_.ranks.at(rank).steps_done;
    read_steps(rank, stream, bytes);
    ranks_gave_steps_ = ranks_gave_steps_ || evidence_.ranks.at(rank).steps_done > steps_before;
  }

  void note_output(RankEvidence& process, OutputStream stream, std::string_view bytes) {
    process.output.feed(stream, bytes, evidence_.now_s);
    if (!messages_.reports_progress()) process.moved_s = evidence_.now_s;
  }

  void read_steps(std::size_t rank, OutputStream stream, std::string_view bytes) {
    if (!step_reader_) return;
    try {
      step_reader_->feed(rank, stream, bytes, clock_.wall_s(), messages_);
    } catch (const InputError& error) {
      refuse({Status::invalid, error.what(), "fix step_pattern", false, true});
      step_reader_.reset();
    }
    show_progress();
  }

  void on_exit(int channel, const Json& news) {
    RankEvidence& process =
        launchers_ ? launchers_->evidence(channel) : evidence_.ranks.at(channel);
    ++exits_;
    process.frozen = news.at("frozen");
    const bool oom_kills = news.at("oom_kills") > 0;
    if (launchers_ && oom_kills) {
      for (RankEvidence& rank : evidence_.ranks)
        rank.oom_killed = rank.oom_killed || rank.host == nodes_.at(channel).host;
    }
    if (news.at("stopped")) return;
    process.exit = RankExit::of(news.at("wait_status"), evidence_.now_s);
    process.oom_killed = oom_kills;
    process.output.flush();
    if (fatal_signal(*process.exit) == SIGTERM) signalled_s_ = signalled_s_.value_or(now_s_);
    if (all_exited()) check_ranks();
  }

  void on_link_end(const Node& node) {
    advance_clock();
    if (!node.done && !give_up_s_) {
      evidence_.launcher.flush();
      const std::vector<std::string> said = evidence_.launcher.last_lines();
      const std::string host = node.host.empty() ? "this host" : node.host;
      const std::string reason = said.empty() ? "" : " (" + said.back() + ")";
      if (node.socket.empty()) {
        note_trouble(
            node, "cannot start ranks on " + host + reason,
            "parorch must be at the same path on every node, and srun able to start a step there");
      } else {
        note_trouble(
            node, "lost node " + host + ": parorch-keeper exited" + reason,
            "the node failed, or something killed parorch-keeper there: check sinfo -R and dmesg");
      }
    }
    finish_if_clean();
  }

  void note_trouble(const Node& node, std::string message, std::string hint) {
    if (evidence_.trouble) return;
    evidence_.trouble = {node.host, std::move(message), std::move(hint), evidence_.now_s};
  }

  void show_progress() {
    if (!spec_.on_progress) return;
    const protocol::Progress* slowest = nullptr;
    for (const RankEvidence& rank : evidence_.ranks) {
      const bool reports = rank.heartbeat_s || rank.steps_done > 0;
      if (reports && (slowest == nullptr || rank.progress.step < slowest->step)) {
        slowest = &rank.progress;
      }
    }
    if (slowest == nullptr || (slowest->phase == shown_.phase && slowest->step == shown_.step))
      return;
    shown_ = *slowest;
    spec_.on_progress(shown_.phase, shown_.step);
  }

  void tick() {
    advance_clock();
    ++ticks_;
    for (RankLog& log : logs_) {
      if (ticks_ % (log.overflows() ? kTicksPerRewrite : kTicksPerAppend) == 0) log.flush();
    }
    if (launchers_ && ticks_ % kTicksPerAppend == 0) launchers_->flush_logs();
    link_->check();
    for (std::size_t index = 0; index < nodes_.size(); ++index) {
      const Node& node = nodes_[index];
      const double limit_s = spec_.node_timeout_s * (node.socket.empty() ? kSlowStartFactor : 1);
      const bool silent = !link_->ended(index) && !node.done && now_s_ - node.heard_s > limit_s;
      if (silent && !give_up_s_) {
        note_trouble(node,
                     fmt::format("lost node {}: no word from it for {:g} s", node.host, limit_s),
                     "the node or its network failed: check sinfo -R, and exclude it");
      }
      // A keeper that srun has not started yet has no ranks, and may never come.
      const bool unborn = node.socket.empty() && nodes_.size() > 1;
      if (silent || (give_up_s_ && (unborn || now_s_ > *give_up_s_))) link_->abandon(index);
    }
    check_ranks();
    finish_if_clean();
  }

  void check_ranks() {
    const bool awaits_interrupt =
        !outcome_.interrupted && signalled_s_ && now_s_ < *signalled_s_ + kAwaitInterruptS;
    if (give_up_s_ || awaits_interrupt) return;
    std::optional<double> settled_s = settled_at_s(evidence_);
    double moved_s = std::ranges::max_element(evidence_.ranks, {}, &RankEvidence::moved_s)->moved_s;
    if (launchers_) {
      if (!settled_s) settled_s = launchers_->settled_at_s();
      moved_s = std::max(moved_s, launchers_->moved_s());
    }
    const bool has_its_steps = counter_ && counter_->may_end();
    if (has_its_steps || all_exited() || (settled_s && now_s_ >= *settled_s)) {
      evidence_.deadline = Deadline::none;
    } else if (spec_.timeout_s > 0 && now_s_ >= spec_.timeout_s) {
      evidence_.deadline = Deadline::timeout;
      evidence_.limit_s = spec_.timeout_s;
    } else if (spec_.stall_timeout_s > 0 && launched_s_ &&
               now_s_ >= std::max(moved_s, *launched_s_) + spec_.stall_timeout_s) {
      evidence_.deadline = Deadline::stall;
      evidence_.limit_s = spec_.stall_timeout_s;
    } else {
      return;
    }
    stop(kFailureGraceS, kFailureGraceS + spec_.kill_timeout_s);
  }

  void stop(double grace_s, double patience_s) {
    const double give_up_s = now_s_ + patience_s + kKeeperMarginS;
    give_up_s_ = std::min(give_up_s_.value_or(give_up_s), give_up_s);
    const std::string order = Json{{"grace_s", grace_s}, {"patience_s", patience_s}}.dump();
    for (std::size_t node = 0; node < nodes_.size(); ++node)
      link_->send(node, {FrameKind::stop, 0, order});
  }

  void finish_if_clean() {
    if (!ticker_ || !link_->ended()) return;
    if (const Node& node = nodes_.front();
        nodes_.size() == 1 && !node.done && !node.socket.empty()) {
      const std::vector<pid_t> strays = kill_strays(node.socket);
      if (!give_up_s_ || (!strays.empty() && now_s_ < *give_up_s_)) return;
      outcome_.survivors = strays;
    }
    for (RankLog& log : logs_) log.flush();
    if (launchers_) launchers_->flush_logs();
    if (awaits_preemption()) return;
    outcome_.ranks = messages_.take_reports();
    if (!outcome_.interrupted) record_verdict();
    outcome_.wall_s = clock_.wall_s();
    defer(loop_, [self = shared_from_this()] {
      std::exchange(self->on_done_, nullptr)(std::move(self->outcome_));
    });
    ticker_.reset();
  }

  /// With a GraceTime, Slurm signals the job's steps and not its batch script. What the ranks did
  /// then is no outcome, and a script that ends by itself before its time is not requeued.
  bool awaits_preemption() {
    const bool signalled = signalled_s_ || keeper_signalled_;
    if (!signalled || interrupt_came_) return false;
    if (asked_slurm_s_ && now_s_ < *asked_slurm_s_ + kAskSlurmPeriodS) return true;
    const Preemption preemption = preemption_of(inherited_environment());
    if (preemption == Preemption::none && !asked_slurm_s_) return false;
    outcome_.interrupted = true;
    if (!asked_slurm_s_ && spec_.on_progress)
      spec_.on_progress("preempted; waiting for the job's end", -1);
    asked_slurm_s_ = now_s_;
    // Slurm's signal does not reach a shell on the login node.
    if (preemption != Preemption::in_grace_time) kill(getpid(), SIGTERM);
    return true;
  }

  void record_verdict() {
    for (RankEvidence& rank : evidence_.ranks) rank.output.flush();
    evidence_.launcher.flush();
    Verdict verdict = launchers_ ? launchers_->judge(evidence_) : judge(evidence_);
    outcome_.status = verdict.status;
    outcome_.error = std::move(verdict.error);
    if (verdict.status != Status::ok) {
      if (verdict.status == Status::timeout && counter_ && counter_->saw_no_step())
        verdict.failure.hint = *counter_->note() + ". Otherwise, " + verdict.failure.hint;
      outcome_.failure = std::move(verdict.failure);
      return;
    }
    for (const auto& note : {swallowed_oom(evidence_), failure_after_finishing(evidence_),
                             counter_ ? counter_->note() : std::nullopt,
                             step_reader_ ? step_reader_->note() : std::nullopt}) {
      if (!note) continue;
      Json& notes = outcome_.ranks.front().figures["notes"];
      if (!notes.is_array()) notes = Json::array();
      notes.push_back(*note);
    }
  }

  EventLoop& loop_;
  GroupSpec spec_;
  std::function<void(GroupOutcome)> on_done_;
  GroupClock clock_;
  GroupPlacement placement_;
  GroupEvidence evidence_;
  RankMessages messages_;
  std::vector<Node> nodes_;
  std::optional<KeeperLink> link_;
  std::vector<RankLog> logs_;
  std::optional<Launchers> launchers_;
  std::optional<StepCounter> counter_;
  std::optional<StepReader> step_reader_;
  std::unique_ptr<Watch> ticker_;  ///< Null once the outcome is on its way.
  GroupOutcome outcome_;
  protocol::Progress shown_;
  bool ranks_gave_steps_ = false;  ///< So the launchers' copy of their output is not read.
  int exits_ = 0;
  double now_s_ = 0;
  std::int64_t ticks_ = 0;
  std::optional<double> launched_s_;
  std::optional<double> signalled_s_;
  bool keeper_signalled_ = false;
  bool interrupt_came_ = false;
  std::optional<double> asked_slurm_s_;
  std::optional<double> give_up_s_;  ///< Set once the group is being stopped.
};

}  // namespace

std::shared_ptr<RunningGroup> start_group(boost::asio::io_context& io, GroupSpec spec,
                                          std::function<void(GroupOutcome)> on_done) {
  auto group = std::make_shared<Group>(io, std::move(spec), std::move(on_done));
  group->start();
  return group;
}

}  // namespace parorch
