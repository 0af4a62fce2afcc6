#include "orchestrator/run/projection.hpp"

#include <fmt/format.h>

#include "common/base/error.hpp"
#include "common/base/text.hpp"
#include "common/base/words.hpp"
#include "common/plan/predict.hpp"
#include "orchestrator/record/fields.hpp"

namespace parorch {
namespace {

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
  task.run.id = hash_text(task.run.id + hardware_text(*task.hardware));
}

std::vector<Round> project_rounds(Json& record, const RunTask& task, std::vector<Round> rounds) {
  for (Round& round : rounds) round.copies = {project_stages(record, task, round.copies)};
  return rounds;
}

}  // namespace parorch
