#include "orchestrator/run/forecast.hpp"

#include <fmt/format.h>

#include "common/base/error.hpp"
#include "common/base/text.hpp"
#include "common/plan/estimate.hpp"
#include "common/plan/few_microbatches.hpp"
#include "common/plan/fit.hpp"
#include "common/train/step.hpp"
#include "orchestrator/host/cores.hpp"
#include "orchestrator/run/projection.hpp"

namespace parorch {
namespace {

/// What keeps a command with a `stack` from having a prediction.
std::optional<std::string> obstacle_to_prediction(const Resolved& run) {
  if (!run.model_problem.empty()) return run.model_problem;
  if (!run.uses("model")) return "give --model, so that its sizes are known";
  Config alone = run.config;
  alone.command.clear();
  return layout_problem(alone, run.model);
}

}  // namespace

void attach_hardware(Session& session, std::vector<RunTask>& tasks, const std::string& hardware,
                     bool project) {
  std::shared_ptr<const Hardware> profile;
  if (!hardware.empty()) profile = std::make_shared<Hardware>(load_hardware(hardware));
  for (RunTask& task : tasks) {
    if (!task.problem.empty()) continue;
    const bool on_gpu = task.run.config.backend == BackendKind::cuda;
    if (!hardware.empty() && profile->gpu != on_gpu) {
      throw InputError(fmt::format(
          "--hardware {} is a profile of a {}, and this runs on the {}; parorch probe writes one "
          "of this machine",
          hardware, profile->gpu ? "GPU" : "CPU", on_gpu ? "GPU" : "CPU"));
    }
    if (!profile && on_gpu && !session.host.gpus().empty()) {
      if (auto known = hardware_of_device(session.host.gpus().front().name))
        profile = std::make_shared<Hardware>(std::move(*known));
    }
    if (profile && profile->gpu == on_gpu) task.hardware = profile;
    if (project) make_projected(task);
  }
}

void add_prediction(TrainingRecord& record, const RunTask& task) {
  const Config& config = task.run.config;
  if (!task.hardware) return;
  if (!task.command.empty()) {
    if (!config.stack_profile) return;
    if (const auto obstacle = obstacle_to_prediction(task.run)) {
      record.notes.edit().emplace_back("no prediction: " + *obstacle);
      return;
    }
  }
  Prediction prediction = predict_in_stack(config, task.run.model, *task.hardware);
  if (task.command.empty()) make_memory_exact(prediction, config, task.run.model, *task.hardware);
  const SimulatedStep& time = prediction.time;
  const auto measured_ms = record.step_ms->median.number();
  // A projection of our own engine has the simulator's bubble, but a command's is a measurement of
  // its own.
  const bool is_comparable =
      record.timing == "measured" || (record.timing == "projected" && !task.command.empty());
  record.prediction = recorded::Prediction{
      .hardware = task.hardware->name,
      .fits = prediction.fits,
      .device_gb = static_cast<double>(prediction.device_bytes) / 1e9,
      .host_gb = static_cast<double>(prediction.host_bytes) / 1e9,
      .step_ms = time.step_ms,
      .exposed_communication_ms = time.exposed_communication_ms,
      .bubble_ms = time.bubble_ms,
      .offload_ms = time.offload_ms,
      .step_error = measured_ms && is_comparable ? time.step_ms / *measured_ms - 1 : Number()};
}

std::optional<GroupOutcome> certain_oom(Host& host, const RunTask& task) {
  if (!task.command.empty()) return std::nullopt;
  const Config& config = task.run.config;
  const bool on_gpu = config.backend == BackendKind::cuda;
  Hardware device = task.hardware ? *task.hardware : Hardware{.gpu = on_gpu};
  device.memory_bytes = on_gpu ? host.gpus().front().memory_bytes : host_memory_bytes();
  std::string has = fmt::format("the {} has", on_gpu ? host.gpus().front().name : "host");
  std::int64_t capacity_bytes = device.memory_bytes;
  if (config.memory_limit_bytes > 0 && config.memory_limit_bytes < capacity_bytes) {
    capacity_bytes = config.memory_limit_bytes;
    has = "memory_limit is";
  }

  GroupOutcome outcome{.status = Status::oom, .ranks = std::vector<RankReport>(config.ranks)};
  StageMemory fullest;
  Failure& failure = outcome.failure.emplace(Failure{.phase = kPredictedPhase});
  for (int stage = 0; stage < config.pp; ++stage) {
    const int first = rank_of_stage(config, stage);
    const StageMemory memory = memory_of(build_step(config, task.run.model, first));
    for (int rank = first; rank < rank_of_stage(config, stage + 1); ++rank)
      outcome.ranks[rank].figures["arena_bytes"] = memory.arena_bytes;
    if (memory.arena_bytes <= fullest.arena_bytes) continue;
    fullest = memory;
    failure.rank = first;
  }
  if (fullest.arena_bytes <= capacity_bytes) return std::nullopt;
  outcome.ranks[failure.rank.value_or(0)].figures["memory"] = bytes_by_kind(fullest.kind_bytes);
  outcome.error = fmt::format("predicted, not run: rank {} needs over {}; {} {} ({})",
                              failure.rank.value_or(0), format_bytes(fullest.arena_bytes), has,
                              format_bytes(capacity_bytes), split_by_kind(fullest.kind_bytes, 0));
  failure.hint = fitting_advice(config, task.run.model, [&](const Config& layout, int groups) {
    return std::min(capacity_bytes, room_bytes(layout, device, groups));
  });
  return outcome;
}

}  // namespace parorch
