#include "common/plan/predict.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/program/memory_plan.hpp"
#include "common/train/step.hpp"

namespace parorch {
namespace {

std::int64_t library_bytes(const Hardware& hardware, int groups) {
  return hardware.library_bytes + groups * hardware.communicator_bytes;
}

}  // namespace

int group_count(const Program& program) {
  return static_cast<int>(
      std::ranges::count_if(program.groups, [](auto& g) { return !g.empty(); }));
}

StageMemory memory_of(const Program& program) {
  const MemoryPlan plan = plan_memory(program);
  return {plan.arena_bytes, plan.kind_bytes, group_count(program)};
}

StageMemory fullest_memory(const Config& config, const ModelSpec& model) {
  StageMemory fullest;
  for (int stage = 0; stage < config.pp; ++stage) {
    const StageMemory memory = memory_of(build_step(config, model, rank_of_stage(config, stage)));
    if (memory.arena_bytes > fullest.arena_bytes) fullest = memory;
  }
  return fullest;
}

int node_size(const Config& config, const Hardware& hardware) {
  return config.nodes > 1 ? config.ranks / config.nodes
                          : std::min(config.ranks, hardware.devices_per_node);
}

std::int64_t room_bytes(const Config& config, const Hardware& hardware, int groups) {
  const std::int64_t limit_bytes = config.memory_limit_bytes;
  if (!hardware.gpu) {
    if (limit_bytes > 0) return limit_bytes;
    return hardware.memory_bytes / node_size(config, hardware) - library_bytes(hardware, groups);
  }
  // The worker's own check keeps this much more free than its libraries turn out to take.
  constexpr std::int64_t kMarginBytes = 150'000'000;
  return (limit_bytes > 0 ? limit_bytes : hardware.memory_bytes) - kMarginBytes -
         library_bytes(hardware, groups);
}

Prediction predict(const Config& config, const ModelSpec& model, const Hardware& hardware,
                   std::span<const std::vector<double>> measured_ms) {
  Prediction prediction{.fits = true};
  CostModel costs(hardware, config.dtype, node_size(config, hardware));
  Simulator simulator(hardware.contention);
  for (int stage = 0; stage < config.pp; ++stage) {
    const Program program = build_step(config, model, rank_of_stage(config, stage));
    simulator.add_stage(program, measured_ms.empty() ? costs.step_ms(program)
                                                     : costs.step_ms(program, measured_ms[stage]));
    const StageMemory& memory = prediction.stages.emplace_back(memory_of(program));
    if (memory.arena_bytes > room_bytes(config, hardware, memory.groups)) prediction.fits = false;
    if (const std::int64_t bytes = memory.arena_bytes + library_bytes(hardware, memory.groups);
        bytes > prediction.device_bytes) {
      prediction.device_bytes = bytes;
      prediction.fullest = stage;
    }
  }
  prediction.time = simulator.run();
  return prediction;
}

Json prediction_json(const Config& config, const Prediction& prediction) {
  Json arenas = Json::array();
  for (int rank = 0; rank < config.ranks; ++rank)
    arenas.push_back(prediction.stages[rank / rank_of_stage(config, 1)].arena_bytes);
  Json kinds = Json::object();
  for (int kind = 0; kind < kMemoryKinds; ++kind) {
    kinds[std::string(name_of(static_cast<MemoryKind>(kind))) + "_gb"] =
        static_cast<double>(prediction.stages[prediction.fullest].kind_bytes.at(kind)) / 1e9;
  }
  return {{"fits", prediction.fits},
          {"arena_bytes", std::move(arenas)},
          {"device_gb", static_cast<double>(prediction.device_bytes) / 1e9},
          {"mem_profile", std::move(kinds)},
          {"step_ms", prediction.time.step_ms},
          {"exposed_communication_ms", prediction.time.exposed_communication_ms},
          {"bubble_ms", prediction.time.bubble_ms}};
}

}  // namespace parorch
