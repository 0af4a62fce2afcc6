#include "orchestrator/run/runner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <list>

#include "common/base/error.hpp"
#include "orchestrator/group/placement.hpp"
#include "orchestrator/process/events.hpp"
#include "orchestrator/record/files.hpp"
#include "orchestrator/record/record.hpp"
#include "orchestrator/record/record_json.hpp"
#include "orchestrator/record/table.hpp"
#include "orchestrator/run/command_files.hpp"
#include "orchestrator/run/forecast.hpp"
#include "orchestrator/run/machine.hpp"
#include "orchestrator/run/projection.hpp"
#include "orchestrator/run/trace.hpp"
#include "orchestrator/run/trial.hpp"

namespace parorch {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// A lost terminal stops a run as Ctrl-C does, unless nohup has seen to it.
std::vector<int> stop_signals() {
  struct sigaction on_hang_up {};
  sigaction(SIGHUP, nullptr, &on_hang_up);
  if (on_hang_up.sa_handler == SIG_IGN) return {SIGINT, SIGTERM};
  return {SIGINT, SIGTERM, SIGHUP};
}

class Runner {
 public:
  Runner(Session& session, const std::vector<RunTask>& tasks, const Store& store,
         const RunPolicy& policy)
      : session_(session),
        tasks_(tasks),
        store_(store),
        policy_(policy),
        names_(task_names(tasks)),
        resources_(node_resources(session.host, std::ranges::any_of(tasks, on_gpu), policy.jobs)),
        records_(tasks.size()),
        retried_(tasks.size()) {}

  RunResult run() {
    signals_ = watch_signals(*loop_, stop_signals(), [this](int signal) { on_signal(signal); });
    advance([this] { sort_out_done(); });
    run_until_idle(*loop_);
    session_.console.clear_progress();
    guarded([this] { store_.write_results(); });
    RunResult result{.error = error_};
    for (std::optional<TrainingRecord>& record : records_) {
      if (record) result.records.push_back(std::move(*record));
    }
    return result;
  }

 private:
  struct Running {
    std::size_t index = 0;
    std::filesystem::path folder;
    TrainingRecord record;
    Clock::time_point began = Clock::now();
    std::size_t neighbours = 0;
    std::unique_ptr<Trial> trial;
  };

  void guarded(const std::function<void()>& action) {
    try {
      action();
    } catch (const std::exception&) {
      stop(std::current_exception());
    }
  }

  /// Does `action`, then starts whatever can start.
  void advance(const std::function<void()>& action) {
    guarded(action);
    guarded([this] { start_waiting(); });
    if (running_.empty()) signals_.reset();
  }

  void stop(const std::exception_ptr& cause) {
    if (!error_) error_ = cause;
    waiting_.clear();
    for (Running& running : running_) running.trial->interrupt();
  }

  void on_signal(int signal) {
    // `timeout` signals its child and then its whole group, which is no second signal.
    constexpr double kEchoS = 0.01;
    if (signal == SIGTERM && terminated_ && seconds_since(*terminated_) < kEchoS) return;
    const auto cause = std::make_exception_ptr(Interrupted(signal));
    if (signal != SIGTERM || error_ || !std::ranges::all_of(tasks_, &RunTask::is_finetune))
      return stop(cause);
    error_ = cause;
    waiting_.clear();
    session_.console.line("SIGTERM: stopping with a checkpoint; a second signal stops at once");
    for (Running& running : running_) running.trial->stop_after_step();
    terminated_ = Clock::now();
  }

  /// Nothing unless a record from this kind of machine and timing stands.
  std::optional<TrainingRecord> standing_record(const RunTask& task) {
    if (!policy_.sweep || policy_.fresh || !task.problem.empty()) return std::nullopt;
    TrainingRecords earlier = training_records(store_.attempts(run_name(task.run)));
    std::erase_if(earlier, [&](const TrainingRecord& record) { return policy_.ignores(record); });
    if (earlier.empty()) return std::nullopt;
    const Json here = machine_of(session_.host, task, {});
    const std::string timing = timing_of(session_.host, task);
    std::erase_if(earlier, [&](const TrainingRecord& record) {
      return field(record.machine, "kind") != here["kind"];
    });
    if (earlier.empty() || earlier.back().timing != timing) {
      session_.console.notice(
          fmt::format("{} has records from other hardware, other libraries, another build of "
                      "parorch or another sharing of GPUs and cores; they are kept, and their "
                      "configs are run again here",
                      store_.folder().string()));
      return std::nullopt;
    }
    if (policy_.wants_again(earlier.back())) return std::nullopt;
    if (inputs_changed(session_, task, earlier.back())) return std::nullopt;
    for (const char* name : {"usable_cores", "nccl_settings"}) {
      const Json& then = field(earlier.back().machine, name);
      if (then == here[name]) continue;
      session_.console.notice(fmt::format(
          "records made with {} {} count as done, though it is {} now; --retry ok runs them again",
          name, json_text(then), json_text(here[name])));
    }
    return earlier.back();
  }

  void sort_out_done() {
    for (std::size_t index = 0; index < tasks_.size(); ++index) {
      records_[index] = standing_record(tasks_[index]);
      if (!records_[index]) waiting_.push_back(index);
    }
    if (const std::size_t done = tasks_.size() - waiting_.size(); done > 0 && policy_.quiet) {
      session_.console.line("from its earlier record:");
    } else if (done > 0) {
      session_.console.line(fmt::format("{} of {} configs are already done in {}", done,
                                        tasks_.size(), store_.folder().string()));
    }
  }

  void start_waiting() {
    for (auto next = waiting_.begin();
         next != waiting_.end() && std::ssize(running_) < policy_.jobs;) {
      next = try_start(*next) ? waiting_.erase(next) : std::next(next);
    }
  }

  /// False if the task has to wait for GPUs or cores.
  bool try_start(std::size_t index) {
    const RunTask& task = tasks_[index];
    if (const std::string problem =
            task.problem.empty() ? resources_.shortfall(task.seated()) : task.problem;
        !problem.empty()) {
      refuse(index, problem);
      return true;
    }
    const std::optional<Grant> grant = resources_.take(task.seated());
    if (!grant) {
      session_.console.notice(
          fmt::format("fewer than {} configs run at a time where the GPUs or cores do not suffice",
                      policy_.jobs));
      return false;
    }
    Running starting{.index = index,
                     .folder = store_.begin_attempt(run_name(task.run)),
                     .record = blank_record(task.run, machine_of(session_.host, task, *grant),
                                            timing_of(session_.host, task))};
    starting.record.command_files = command_files(task.command);
    if (const auto oom = policy_.skip_oom ? certain_oom(session_.host, task) : std::nullopt) {
      resources_.give_back(*grant, {});
      complete_record(starting.record, task.run, {Round{.copies = {*oom}}});
      add_prediction(starting.record, task);
      keep(starting);
      return true;
    }
    notice_sharing(session_, task, *grant);
    const auto place = running_.insert(running_.end(), std::move(starting));
    for (Running& running : running_)
      running.neighbours = std::max(running.neighbours, running_.size() - 1);
    place->trial = std::make_unique<Trial>(
        *loop_, task, *grant, place->folder, [this] { show_progress(); },
        [this, place] { advance([&] { finish(place); }); });
    place->trial->start();
    return true;
  }

  void refuse(std::size_t index, const std::string& problem) {
    if (!policy_.sweep) throw InputError(problem);
    const Resolved& run = tasks_[index].run;
    show_outcome(index, records_[index].emplace(
                            store_.save_invalid(run_name(run), invalid_record(run, problem))));
  }

  void finish(std::list<Running>::iterator place) {
    Running done = std::move(*place);
    running_.erase(place);
    const Trial& trial = *done.trial;
    resources_.give_back(trial.grant(), trial.survivors());
    try {
      if (trial.error()) std::rethrow_exception(trial.error());
    } catch (const InputError& error) {
      std::error_code has_logs;
      std::filesystem::remove(done.folder, has_logs);
      return refuse(done.index, error.what());
    }
    for (const int pid : trial.survivors()) {
      done.record.notes.edit().emplace_back(fmt::format(
          "process {} could not be killed, so its GPUs are not used again in this sweep", pid));
    }
    if (!trial.interrupted()) complete(done.record, tasks_[done.index], trial.rounds());
    for (const Text& note : *done.record.notes) session_.console.notice(*note);
    if (!trial.interrupted()) keep(done);
  }

  void complete(TrainingRecord& record, RunTask task, const std::vector<Round>& rounds) {
    forget_outputs(record.command_files);
    if (task.projected) {
      complete_record(record, task.run, project_rounds(record, task, rounds));
    } else {
      follow_launchers_ranks(record, task, rounds.front());
      complete_record(record, task.run, rounds);
    }
    add_prediction(record, task);
  }

  void follow_launchers_ranks(TrainingRecord& record, RunTask& task, const Round& first) {
    if (const auto ranks =
            std::ssize(first.alone ? first.alone->ranks : first.copies.front().ranks);
        ranks != task.run.config.ranks) {
      task.take_launchers_ranks(static_cast<int>(ranks));
      record.num_gpus = ranks;
      record.config = task.run.config;
      record.timing = std::string(timing_of(session_.host, task));
      if (!record.batch_size.is_null()) record.batch_size = task.run.config.batch;
    }
  }

  void keep(Running& done) {
    done.record.wall_s = seconds_since(done.began);
    done.record.neighbours = static_cast<std::int64_t>(done.neighbours);
    if (const auto& follower = tasks_[done.index].follower) follower->complete(done.record);
    TrainingRecord& record = records_[done.index].emplace(std::move(done.record));
    show_outcome(done.index, record);
    store_.save(done.folder, record);
    ++finished_;
    if (const RunTask& task = tasks_[done.index];
        !task.trace.empty() && record.status == Status::ok) {
      const GroupOutcome& group = done.trial->rounds().front().copies.front();
      replace_file(task.trace, json_text(chrome_trace(task.run, group.ranks, record), -1));
    }
    const bool transient = record.status == Status::nccl_crash || record.status == Status::timeout;
    if (transient && !error_ && retried_[done.index] < policy_.retries) {
      session_.console.line(fmt::format("{}: retry {} of {}", names_[done.index],
                                        ++retried_[done.index], policy_.retries));
      waiting_.push_front(done.index);
    }
    // Merging takes longer as the folder grows, so it is held to a twentieth of the time.
    if (waiting_.empty() || error_ || seconds_since(merged_) < 20 * merge_s_) return;
    merged_ = Clock::now();
    store_.write_results();
    merge_s_ = seconds_since(merged_);
  }

  [[nodiscard]] std::string title(std::size_t index) const {
    return policy_.sweep && !policy_.quiet
               ? fmt::format("[{}/{}] {}", index + 1, tasks_.size(), names_[index])
               : names_[index];
  }

  void show_outcome(std::size_t index, const TrainingRecord& record) {
    if (policy_.sweep && !policy_.quiet)
      session_.console.line(title(index) + ": " + outcome_line(record));
  }

  void show_progress() {
    const Running& first = running_.front();
    std::string text = title(first.index) + ": " + first.trial->progress();
    if (running_.size() > 1) text += fmt::format(" (and {} more)", running_.size() - 1);
    if (finished_ > 0 && !waiting_.empty()) {
      const auto left = static_cast<double>(waiting_.size() + running_.size());
      text += fmt::format("; about {} for the sweep",
                          format_duration(seconds_since(began_) / finished_ * left));
    }
    session_.console.progress(text);
  }

  Session& session_;
  const std::vector<RunTask>& tasks_;
  const Store& store_;
  const RunPolicy& policy_;
  std::vector<std::string> names_;
  Resources resources_;
  std::vector<std::optional<TrainingRecord>> records_;
  std::vector<int> retried_;

  std::shared_ptr<EventLoop> loop_ = make_event_loop();
  std::unique_ptr<Watch> signals_;
  std::list<std::size_t> waiting_;
  std::list<Running> running_;
  std::exception_ptr error_;
  std::optional<Clock::time_point> terminated_;
  int finished_ = 0;
  Clock::time_point began_ = Clock::now();
  Clock::time_point merged_ = began_;
  double merge_s_ = 0;
};

}  // namespace

bool RunPolicy::ignores(const TrainingRecord& record) const {
  return record.status == Status::invalid ||
         (!skip_oom && record.failure->phase == kPredictedPhase);
}

bool RunPolicy::wants_again(const TrainingRecord& record) const {
  const std::optional<Status>& status = record.status.value();
  return !status || retry.contains(*status);
}

bool inputs_changed(Session& session, const RunTask& task, const TrainingRecord& record) {
  if (const auto file = changed_file(record.command_files)) {
    session.console.notice(fmt::format(
        "{} has changed since some records were made; their configs are run again", *file));
    return true;
  }
  if (record.inputs.json() == inputs_fingerprint(task.run)) return false;
  session.console.notice(
      "a model's config.json, its weights or the tokens have changed since some records were "
      "made; their configs are run again");
  return true;
}

RunResult run_tasks(Session& session, const std::vector<RunTask>& tasks, const Store& store,
                    const RunPolicy& policy) {
  return Runner(session, tasks, store, policy).run();
}

void require_startable(Session& session, const RunTask& task) {
  const std::string problem =
      node_resources(session.host, on_gpu(task), 1).shortfall(task.seated());
  if (!problem.empty()) throw InputError(problem);
  place_group(group_spec(task, {}));
}

GroupOutcome run_group(Session& session, const RunTask& task, const std::filesystem::path& log_dir,
                       const std::string& title) {
  require_startable(session, task);
  RunTask single = task;
  single.run.config.repeat = single.run.config.copies = 1;
  const Grant grant =
      node_resources(session.host, on_gpu(task), 1).take(single.run.config).value_or(Grant());
  const std::string name = title.empty() ? task_names({task}).front() : title;
  const auto loop = make_event_loop();
  std::unique_ptr<Watch> signals;
  Trial trial(
      *loop, single, grant, log_dir,
      [&] { session.console.progress(name + ": " + trial.progress()); }, [&] { signals.reset(); });
  int caught = 0;
  signals = watch_signals(*loop, stop_signals(), [&](int signal) {
    caught = signal;
    trial.interrupt();
  });
  trial.start();
  run_until_idle(*loop);
  session.console.clear_progress();
  if (caught != 0) throw Interrupted(caught);
  if (trial.error()) std::rethrow_exception(trial.error());
  return trial.rounds().front().copies.front();
}

}  // namespace parorch
