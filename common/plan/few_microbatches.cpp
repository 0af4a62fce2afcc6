#include "common/plan/few_microbatches.hpp"

#include <algorithm>

#include "common/program/memory_plan.hpp"
#include "common/train/step.hpp"

namespace parorch {
namespace {

/// Of one rank of each stage together.
std::int64_t instructions_of(const Config& config, const ModelSpec& model, int microbatches) {
  // Laying out a layer's parameters costs as much as two microbatches through it.
  constexpr std::int64_t kEachLayer = 36;
  constexpr std::int64_t kMoreWithExperts = 50;
  constexpr std::int64_t kEachRingStep = 16;
  const std::int64_t expert_layers =
      model.sum_over_layers([&](int layer) { return model.layer(layer).experts ? 1 : 0; });
  const std::int64_t ring_steps =
      config.cp > 1 ? std::int64_t{config.cp} * model.layers * config.micro_batch : 0;
  return (kEachLayer * (model.layers + config.pp) + kMoreWithExperts * expert_layers) *
             (microbatches + 2) +
         kEachRingStep * ring_steps * microbatches;
}

/// The microbatches that go through a stage's chunks together. The short steps have two such rounds
/// and three.
int round_length(const Config& config) {
  const int rounds = std::max(1, config.microbatches() / config.pp);
  return config.virtual_stages > 1 ? static_cast<int>(ceil_div(config.microbatches(), rounds))
                                   : config.pp;
}

bool is_long(const Config& config, const ModelSpec& model) {
  constexpr std::int64_t kQuickInstructions = 30'000;
  return config.microbatches() > 5 * round_length(config) &&
         instructions_of(config, model, config.microbatches()) > kQuickInstructions;
}

Config with_rounds(Config config, int rounds) {
  config.global_batch = rounds * round_length(config) * config.micro_batch * config.dp();
  return config;
}

/// What a stage holds for the tokens of all its microbatches: inputs, targets, positions in
/// isolated records, and losses.
std::int64_t token_bytes(const Config& config, bool last_stage) {
  const std::int64_t tokens = std::int64_t{config.replica_batch()} * config.seq;
  return round_up((config.isolate_records ? 12 : 8) * tokens + (config.masked_loss ? 4 : 0),
                  kBufferAlignment) +
         (last_stage ? round_up(4 * tokens / config.cp, kBufferAlignment) : 0);
}

void add_token_bytes(StageMemory& memory, const Config& brief, const Config& config,
                     bool last_stage) {
  const std::int64_t bytes = token_bytes(config, last_stage) - token_bytes(brief, last_stage);
  memory.arena_bytes += bytes;
  memory.kind_bytes.at(static_cast<std::size_t>(MemoryKind::buffers)) += bytes;
}

}  // namespace

Prediction predict_quickly(const Config& config, const ModelSpec& model, const Hardware& hardware) {
  if (!is_long(config, model)) return predict(config, model, hardware);
  const SimulatedStep shorter = predict(with_rounds(config, 2), model, hardware).time;
  const Config brief = with_rounds(config, 3);
  Prediction longer = predict(brief, model, hardware);
  const double more_rounds = 1.0 * config.microbatches() / round_length(config) - 3;
  for (const auto part : {&SimulatedStep::step_ms, &SimulatedStep::exposed_communication_ms,
                          &SimulatedStep::bubble_ms, &SimulatedStep::offload_ms}) {
    longer.time.*part += more_rounds * std::max(0.0, longer.time.*part - shorter.*part);
  }
  for (int stage = 0; stage < config.pp; ++stage)
    add_token_bytes(longer.stages[stage], brief, config, stage == config.pp - 1);
  return with_memory_verdict(std::move(longer.stages), longer.time, config, hardware);
}

void make_memory_exact(Prediction& prediction, const Config& config, const ModelSpec& model,
                       const Hardware& hardware) {
  constexpr std::int64_t kMostInstructions = 600'000;
  if (!is_long(config, model) ||
      instructions_of(config, model, config.microbatches()) > kMostInstructions)
    return;
  std::vector<StageMemory> stages;
  stages.reserve(config.pp);
  for (int stage = 0; stage < config.pp; ++stage)
    stages.push_back(memory_of(build_step(config, model, rank_of_stage(config, stage))));
  prediction = with_memory_verdict(std::move(stages), prediction.time, config, hardware);
}

StageMemory fullest_memory_quickly(const Config& config, const ModelSpec& model) {
  if (!is_long(config, model)) return fullest_memory(config, model);
  const Config brief = with_rounds(config, 3);
  StageMemory memory = fullest_memory(brief, model);
  add_token_bytes(memory, brief, config, true);
  return memory;
}

std::int64_t simulated_instructions(const Config& config, const ModelSpec& model) {
  return instructions_of(
      config, model, is_long(config, model) ? 5 * round_length(config) + 2 : config.microbatches());
}

}  // namespace parorch
