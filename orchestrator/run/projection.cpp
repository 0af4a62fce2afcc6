#include "orchestrator/run/projection.hpp"

#include <fmt/format.h>

#include <numeric>

#include "common/base/error.hpp"
#include "common/base/text.hpp"
#include "common/base/words.hpp"
#include "common/plan/predict.hpp"
#include "orchestrator/record/fields.hpp"

namespace parorch {
namespace {

using Stages = std::vector<GroupOutcome>;

const Json& figures_of(const GroupOutcome& stage) { return stage.ranks.front().figures; }

double mean(const std::vector<double>& values) {
  return std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
}

/// Of a figure that each stage has reported.
std::vector<double> by_stage(const Stages& stages, std::string_view path) {
  std::vector<double> values;
  for (const GroupOutcome& stage : stages)
    values.push_back(number_field(figures_of(stage), path).value_or(0));
  return values;
}

std::vector<double> step_ms_by_stage(const Stages& stages, int warmup) {
  std::vector<double> times;
  for (const GroupOutcome& stage : stages) times.push_back(median_step_ms(stage, warmup));
  return times;
}

/// The ranks of a stage have the arena of the one that ran; all else is said of that one only.
std::vector<RankReport> reports_by_rank(const Config& config, const Stages& stages) {
  std::vector<RankReport> ranks(config.ranks);
  for (int stage = 0; stage < std::ssize(stages); ++stage) {
    const RankReport& ran = stages[stage].ranks.front();
    const int first = rank_of_stage(config, stage);
    ranks[first] = {.host = ran.host, .figures = ran.figures};
    ranks[first].figures.erase("breakdown");
    ranks[first].figures.erase("projection");
    if (!ran.figures.contains("arena_bytes")) continue;
    for (int rank = first + 1; rank < rank_of_stage(config, stage + 1); ++rank)
      ranks[rank].figures["arena_bytes"] = field(ran.figures, "arena_bytes");
  }
  return ranks;
}

/// The slowest stage's steps, each with what that stage would wait for the others.
std::vector<protocol::Step> steps_of(const Stages& stages, int warmup, double step_ms) {
  const std::vector<double> own_ms = step_ms_by_stage(stages, warmup);
  const auto slowest = std::ranges::max_element(own_ms);
  std::vector<protocol::Step> steps;
  for (const auto& [number, step] : group_steps(stages[slowest - own_ms.begin()])) {
    if (step.ms) steps.push_back({number, *step.ms + step_ms - *slowest});
  }
  return steps;
}

/// On the CPU only computation is timed, one instruction after another. On a GPU a stage's step has
/// run whole, over the stand-in, and lacks only the bubble.
recorded::Projection project_worker(GroupOutcome& whole, const RunTask& task,
                                    const Stages& stages) {
  const Config& config = task.run.config;
  const bool ran_whole = config.backend == BackendKind::cuda;
  const std::vector<double> own_ms = step_ms_by_stage(stages, config.warmup);
  std::vector<std::vector<double>> measured_ms;
  for (int stage = 0; stage < config.pp; ++stage) {
    const Json& timeline = figures_of(stages[stage]).at(protocol::kTimelineKey);
    measured_ms.push_back(ran_whole ? overlapped_instruction_ms(timeline, own_ms[stage])
                                    : instruction_ms(timeline, own_ms[stage]));
  }
  const Prediction simulated = predict(config, task.run.model, *task.hardware, measured_ms);
  for (int stage = 0; stage < config.pp; ++stage) {
    Json& bytes = whole.ranks[rank_of_stage(config, stage)].figures["device_bytes"];
    bytes = bytes.get<std::int64_t>() +
            nccl_bytes(config, *task.hardware, simulated.stages[stage].groups);
  }
  SimulatedStep time = simulated.time;
  whole.ranks.front().steps = {{.step = config.warmup, .ms = time.step_ms}};
  if (ran_whole) {
    // A stage alone has waited for its own messages, which the simulator counts as bubble.
    const double messages_ms = mean(by_stage(stages, "breakdown.bubble_ms"));
    const double waiting_ms = config.pp > 1 ? time.bubble_ms - messages_ms : 0;
    time.exposed_communication_ms = mean(by_stage(stages, "breakdown.communication_ms.exposed"));
    whole.ranks.front().steps = steps_of(
        stages, config.warmup, std::max(mean(own_ms) + waiting_ms, std::ranges::max(own_ms)));
  }
  return {.hardware = task.hardware->name,
          .exposed_communication_ms = time.exposed_communication_ms,
          .bubble_ms = time.bubble_ms};
}

recorded::Projection project_command(GroupOutcome& whole, const RunTask& task,
                                     const Stages& stages) {
  const Config& config = task.run.config;
  const std::vector<double> own_ms = step_ms_by_stage(stages, config.warmup);
  const std::vector<double> communicators = by_stage(stages, "projection.communicators");
  for (int stage = 0; stage < config.pp; ++stage) {
    Json& figures = whole.ranks[rank_of_stage(config, stage)].figures;
    if (const auto reserved = number_field(figures, "peak_reserved_bytes")) {
      figures["device_bytes"] =
          *reserved + task.hardware->library_bytes +
          nccl_bytes(config, *task.hardware, static_cast<int>(communicators[stage]));
    }
  }
  double step_ms = std::ranges::max(own_ms);
  Count microbatches;
  if (config.pp > 1) {
    // From a stage's first message to its last. The first stage starts before and ends after them,
    // so it is taken to spend as long outside the pipeline as the second.
    std::vector<double> passes_ms = by_stage(stages, "projection.pipeline_ms");
    passes_ms[0] = own_ms[0] - (own_ms[1] - passes_ms[1]);
    for (int stage = 0; stage < config.pp; ++stage)
      passes_ms[stage] = std::clamp(passes_ms[stage], 0.0, own_ms[stage]);
    const int passes = std::max(1.0, by_stage(stages, "projection.forward_passes").front());
    step_ms += pipeline_ms(passes_ms, passes) - std::ranges::max(passes_ms);
    microbatches = passes;
  }
  whole.ranks.front().steps = steps_of(stages, config.warmup, step_ms);
  const bool hooked =
      number_field(figures_of(stages[0]), "projection.communication_ms").has_value();
  return {
      .hardware = task.hardware->name,
      .exposed_communication_ms = Number(),
      .bubble_ms = step_ms - mean(own_ms),
      .communication_ms = hooked ? mean(by_stage(stages, "projection.communication_ms")) : Number(),
      .stage_ms = list_of_values(own_ms),
      .forward_passes = microbatches};
}

/// Why a command that ended ok has no figures.
std::optional<std::string> missing_figures(const Config& config, const GroupOutcome& stage) {
  const auto steps = group_steps(stage);
  const bool timed = std::ranges::any_of(steps, [&](const auto& numbered) {
    return numbered.first >= config.warmup && numbered.second.ms;
  });
  if (!timed) {
    const Json& notes = field(figures_of(stage), "notes");
    return notes.empty() ? "no step was timed" : notes.back().get<std::string>();
  }
  if (config.ranks > 1 && !number_field(figures_of(stage), "projection.communicators"))
    return fmt::format("the program made its steps without NCCL, so it is not one of {} ranks",
                       config.ranks);
  if (config.pp > 1 && !number_field(figures_of(stage), "projection.pipeline_ms"))
    return "only the pipeline of a PyTorch program can be projected";
  return std::nullopt;
}

GroupOutcome project_stages(TrainingRecord& record, const RunTask& task, const Stages& stages) {
  const Config& config = task.run.config;
  GroupOutcome whole = stages.back();
  whole.ranks = reports_by_rank(config, stages);
  if (whole.failure) {
    // A stage runs alone, as rank 0 of its group.
    if (whole.failure->rank)
      whole.failure->rank = rank_of_stage(config, static_cast<int>(stages.size()) - 1);
    if (whole.status == Status::diverged) {
      whole.status = Status::invalid;
      whole.failure->hint =
          "a projection makes up the other ranks' values: turn off the program's check of the loss";
    }
  }
  for (const GroupOutcome& stage : stages) {
    if (whole.status != Status::ok || task.command.empty()) break;
    if (const auto reason = missing_figures(config, stage)) {
      whole.status = Status::invalid;
      whole.error = "nothing to project: " + *reason;
    }
  }
  if (whole.status == Status::ok) {
    record.projection = task.command.empty() ? project_worker(whole, task, stages)
                                             : project_command(whole, task, stages);
  } else if (!task.command.empty()) {
    record.projection = recorded::Projection{.hardware = task.hardware->name};
  }
  return whole;
}

void prepare_command(RunTask& task) {
  Config& config = task.run.config;
  if (config.backend != BackendKind::cuda) {
    throw InputError(fmt::format(
        "--project runs a command as one rank of many on a GPU, and {}; parorch plan predicts "
        "without one",
        task.run.given.contains("backend") ? "backend is cpu" : "there is no GPU here"));
  }
  config.measure = true;
  // A rank without peers has even steps, and a large model's are long.
  if (!task.run.uses("warmup")) config.warmup = 3;
  if (!task.run.uses("steps")) config.steps = 5;
  // Nothing answers a program that waits for its peers by means of its own, such as a file.
  if (!task.run.given.contains("stall_timeout")) config.stall_timeout_s = 600;
}

}  // namespace

void make_projected(RunTask& task) {
  const Config& config = task.run.config;
  if (config.fault || config.copies > 1 || !task.trace.empty())
    throw InputError("--project runs one rank, so it takes no fault, copies or --trace");
  if (!task.command.empty()) {
    prepare_command(task);
  } else if (config.offload == Offload::zenflow) {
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
  if (task.command.empty()) {
    task.job[protocol::kTimelineKey] = true;
    task.job[protocol::kCommunicatorKey] = task.hardware->communicator_bytes;
    task.job[protocol::kPeerBuffersKey] = peer_buffer_bytes(config, *task.hardware);
  }
  // So that it neither replaces nor stands for the measured record, or one of another profile.
  task.run.id = hash_text(task.run.id + hardware_text(*task.hardware));
}

std::vector<Round> project_rounds(TrainingRecord& record, const RunTask& task,
                                  std::vector<Round> rounds) {
  for (Round& round : rounds) round.copies = {project_stages(record, task, round.copies)};
  return rounds;
}

}  // namespace parorch
