#include "orchestrator/run/forecast.hpp"

#include <fmt/format.h>

#include "common/base/error.hpp"
#include "common/base/spelling.hpp"
#include "common/base/text.hpp"
#include "common/plan/fit.hpp"
#include "common/train/step.hpp"
#include "orchestrator/host/cores.hpp"
#include "orchestrator/record/fields.hpp"

namespace parorch {
namespace {

void make_projected(RunTask& task) {
  const Config& config = task.run.config;
  if (!task.command.empty() || config.fault || config.copies > 1 || !task.trace.empty()) {
    throw InputError("--project needs the built-in worker, and no fault, copies or --trace");
  }
  if (config.offload == Offload::zenflow) {
    throw InputError(
        "--project times one step, and ZenFlow's steps differ; parorch plan predicts it");
  }
  if (!task.hardware) {
    throw InputError(fmt::format(
        "--project takes communication times from a hardware profile, and none is built in for "
        "this machine; write one with parorch probe and pass it as --hardware FILE{}",
        config.backend == BackendKind::cuda
            ? ", or name the nearest of " + joined(built_in_hardware_names())
            : ""));
  }
  task.projected = true;
  task.job[protocol::kTimelineKey] = true;
  task.job[protocol::kCommunicatorKey] = task.hardware->communicator_bytes;
  // So that it neither replaces nor stands for the measured record, or one of another profile.
  task.run.id = fmt::format("{:016x}", stable_hash(task.run.id + hardware_text(*task.hardware)));
}

/// The ranks of a stage have the arena of the one that ran; all else is said of that one only.
std::vector<RankReport> reports_by_rank(const Config& config,
                                        const std::vector<GroupOutcome>& stages) {
  std::vector<RankReport> ranks(config.ranks);
  for (int stage = 0; stage < std::ssize(stages); ++stage) {
    const RankReport& ran = stages[stage].ranks.front();
    const int first = rank_of_stage(config, stage);
    ranks[first] = {.host = ran.host, .figures = ran.figures};
    ranks[first].figures.erase("breakdown");
    for (int rank = first + 1; rank < rank_of_stage(config, stage + 1); ++rank)
      ranks[rank].figures["arena_bytes"] = field(ran.figures, "arena_bytes");
  }
  return ranks;
}

GroupOutcome project_stages(Json& record, const RunTask& task,
                            const std::vector<GroupOutcome>& stages) {
  const Config& config = task.run.config;
  GroupOutcome whole = stages.back();
  whole.ranks = reports_by_rank(config, stages);
  if (whole.failure && whole.failure->rank)
    whole.failure->rank = rank_of_stage(config, static_cast<int>(stages.size()) - 1);
  if (whole.status != Status::ok) return whole;

  std::vector<std::vector<double>> measured_ms;
  measured_ms.reserve(stages.size());
  for (const GroupOutcome& stage : stages) {
    measured_ms.push_back(instruction_ms(stage.ranks.front().figures.at(protocol::kTimelineKey),
                                         median_step_ms(stage, config.warmup)));
  }
  const Prediction projection = predict(config, task.run.model, *task.hardware, measured_ms);
  for (int stage = 0; stage < config.pp; ++stage) {
    Json& bytes = whole.ranks[rank_of_stage(config, stage)].figures["device_bytes"];
    bytes = bytes.get<std::int64_t>() +
            projection.stages[stage].groups * task.hardware->communicator_bytes;
  }
  const SimulatedStep& time = projection.time;
  whole.ranks.front().steps = {{.step = config.warmup, .ms = time.step_ms}};
  record["projection"] = {{"hardware", task.hardware->name},
                          {"exposed_communication_ms", time.exposed_communication_ms},
                          {"bubble_ms", time.bubble_ms}};
  return whole;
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
    if (task.command.empty() && profile && profile->gpu == on_gpu) task.hardware = profile;
    if (project) make_projected(task);
  }
}

void add_prediction(Json& record, const RunTask& task) {
  if (!task.hardware) return;
  const Config& config = task.run.config;
  const Prediction prediction = predict(config, task.run.model, *task.hardware);
  Json& json = record["prediction"] = {{"hardware", task.hardware->name}};
  json.update(prediction_json(config, prediction));
  // The record has these already, to the byte.
  json.erase("arena_bytes");
  json.erase("mem_profile");
  const auto measured_ms = number_field(record, "step_ms.median");
  json["step_error"] = measured_ms && field(record, "timing") == "measured"
                           ? Json(prediction.time.step_ms / *measured_ms - 1)
                           : Json();
}

std::vector<Round> project_rounds(Json& record, const RunTask& task, std::vector<Round> rounds) {
  for (Round& round : rounds) round.copies = {project_stages(record, task, round.copies)};
  return rounds;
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
