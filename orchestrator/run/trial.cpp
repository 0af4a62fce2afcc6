#include "orchestrator/run/trial.hpp"

#include <fmt/format.h>
#include <sched.h>

#include "common/base/words.hpp"
#include "orchestrator/host/environment.hpp"
#include "orchestrator/process/events.hpp"
#include "orchestrator/record/files.hpp"
#include "orchestrator/run/hook.hpp"

namespace parorch {
namespace {

/// Children that are started in its lifetime inherit the cores.
class Pinned {
 public:
  explicit Pinned(const std::vector<int>& cores) {
    sched_getaffinity(0, sizeof before_, &before_);
    cpu_set_t mask{};
    for (const int core : cores) CPU_SET(core, &mask);
    sched_setaffinity(0, sizeof mask, &mask);
  }
  ~Pinned() { sched_setaffinity(0, sizeof before_, &before_); }
  Pinned(const Pinned&) = delete;
  Pinned& operator=(const Pinned&) = delete;

 private:
  cpu_set_t before_{};
};

}  // namespace

GroupSpec group_spec(const RunTask& task, const Grant& grant, const std::filesystem::path& log_dir,
                     int stage) {
  const Config config = task.seated();
  const bool on_gpu = config.backend == BackendKind::cuda;
  GroupSpec spec{.command = task.command,
                 .ranks = config.ranks,
                 .env = config.env,
                 .job = task.job,
                 .timeout_s = config.timeout_s,
                 .stall_timeout_s = config.stall_timeout_s,
                 .log_dir = log_dir,
                 .nodes = config.nodes,
                 .share_gpus = on_gpu && ranks_per_node(config) > std::ssize(grant.gpus)};
  if (config.bind != Bind::none || names_cores(config)) {
    spec.bind = {.apart = config.bind == Bind::automatic,
                 .cpus = config.bind_cores,
                 .reserved = config.reserve_cores,
                 .ranks = ranks_per_node(config),
                 .copies = config.copies,
                 .on_gpu = on_gpu,
                 .split = on_gpu || !task.command.empty()};
  }
  spec.job["config"] = task.run.config;
  if (!task.model_folder.empty()) spec.job["config"]["model"] = task.model_folder;
  spec.job["model"] = task.run.model_problem.empty() ? Json(task.run.model) : Json();
  if (!task.trace.empty()) spec.job[protocol::kTimelineKey] = true;
  if (task.command.empty()) {
    spec.job[protocol::kModelSpecKey] = spec_json(task.run.model);
    spec.command = {Host::worker_path(config.backend)};
  } else if (task.run.given.contains("threads") ||
             (grant.restricted && !variable("OMP_NUM_THREADS"))) {
    spec.env.emplace("OMP_NUM_THREADS", std::to_string(config.threads));
  }
  if (!on_gpu && task.run.given.contains("backend")) spec.env.emplace("CUDA_VISIBLE_DEVICES", "");
  if (on_gpu && grant.restricted) {
    std::vector<std::string> handles;
    handles.reserve(grant.gpus.size());
    for (const Gpu& gpu : grant.gpus) handles.push_back(gpu.handle);
    spec.env.emplace("CUDA_VISIBLE_DEVICES", joined(handles, ","));
  }
  add_hooks(spec, task, grant, stage);
  return spec;
}

Trial::Trial(EventLoop& loop, const RunTask& task, Grant grant, std::filesystem::path log_dir,
             std::function<void()> on_progress, std::function<void()> on_done)
    : loop_(loop),
      task_(task),
      grant_(std::move(grant)),
      log_dir_(std::move(log_dir)),
      on_progress_(std::move(on_progress)),
      on_done_(std::move(on_done)) {}

void Trial::start() {
  rounds_.emplace_back();
  start_groups();
}

void Trial::interrupt() {
  stopping_ = true;
  for (const auto& group : groups_) group->interrupt();
}

void Trial::stop_after_step() {
  stopping_ = true;
  for (const auto& group : groups_) group->stop_after_step();
}

bool Trial::wants_baseline() const { return task_.run.config.copies > 1 && !rounds_.back().alone; }

void Trial::start_groups() {
  const Config& config = task_.run.config;
  groups_.clear();
  pace_ = {};
  note_progress("", -1);
  const std::string round = config.repeat > 1 ? fmt::format("repeat{}/", rounds_.size()) : "";
  try {
    if (task_.projected) {
      start_one(fmt::format("{}stage{}", round, rounds_.back().copies.size()));
    } else if (config.copies == 1 || wants_baseline()) {
      start_one(round + (config.copies > 1 ? "alone" : ""));
    } else {
      for (int copy = 1; copy <= config.copies; ++copy)
        start_one(fmt::format("{}copy{}", round, copy));
    }
  } catch (const std::exception&) {
    error_ = std::current_exception();
    interrupt();
    if (running_ == 0) defer(loop_, on_done_);
  }
}

void Trial::start_one(const std::string& name) {
  GroupSpec spec =
      group_spec(task_, grant_, log_dir_ / name, static_cast<int>(rounds_.back().copies.size()));
  if (spec.bind) spec.bind->copy = static_cast<int>(groups_.size());
  std::error_code error;
  std::filesystem::create_directories(spec.log_dir, error);
  if (error) throw WriteError(spec.log_dir, error);
  if (groups_.empty())
    spec.on_progress = [this](const std::string& phase, int step) { note_progress(phase, step); };
  std::optional<Pinned> pinned;
  if (grant_.restricted) pinned.emplace(grant_.cores);
  groups_.push_back(start_group(
      loop_, std::move(spec), [this](GroupOutcome outcome) { on_group_done(std::move(outcome)); }));
  ++running_;
}

void Trial::on_group_done(GroupOutcome outcome) {
  survivors_.insert(survivors_.end(), outcome.survivors.begin(), outcome.survivors.end());
  interrupted_ = interrupted_ || outcome.interrupted;
  failed_ = failed_ || outcome.status != Status::ok;
  const bool was_baseline = wants_baseline();
  if (was_baseline) {
    rounds_.back().alone = std::move(outcome);
  } else {
    rounds_.back().copies.push_back(std::move(outcome));
  }
  if (--running_ > 0) return;

  const bool mid_round =
      was_baseline || (task_.projected && std::ssize(rounds_.back().copies) < task_.run.config.pp);
  const bool has_more = !failed_ && (mid_round || std::ssize(rounds_) < task_.run.config.repeat);
  interrupted_ = interrupted_ || (has_more && stopping_);
  if (!has_more || interrupted_) {
    defer(loop_, on_done_);
  } else if (mid_round) {
    start_groups();
  } else {
    start();
  }
}

void Trial::note_progress(const std::string& phase, int step) {
  phase_ = phase;
  step_ = step;
  if (step > 0) pace_.note(step);
  on_progress_();
}

std::string Trial::progress() const {
  const Config& config = task_.run.config;
  const std::string round =
      config.repeat > 1 ? fmt::format("repeat {} of {}, ", rounds_.size(), config.repeat) : "";
  if (task_.follower && !groups_.empty())
    return task_.follower->progress(phase_, step_, groups_.front()->report(0));
  if (step_ < 0) return round + (phase_.empty() ? "running" : phase_);
  const int steps = config.warmup + config.steps;
  const bool counted = task_.command.empty() || config.measure || !config.step_pattern.empty();
  if (!counted || config.duration_s > 0) return fmt::format("{}step {}", round, step_ + 1);
  if (step_ >= steps) return round + "finishing";
  return fmt::format("{}step {} of {}{}", round, step_ + 1, steps, pace_.time_left(step_, steps));
}

}  // namespace parorch
