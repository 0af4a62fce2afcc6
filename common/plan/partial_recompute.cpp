#include "common/plan/partial_recompute.hpp"

#include <algorithm>
#include <cmath>

#include "common/plan/fit.hpp"
#include "common/train/pipeline.hpp"

namespace parorch {
namespace {

int most_layers_of_a_stage(const Config& config, const ModelSpec& model) {
  const std::vector<Chunk> chunks = split_layers(config, model);
  std::vector<int> layers(config.pp);
  for (std::size_t i = 0; i < chunks.size(); ++i) layers[i % config.pp] += chunks[i].layers;
  return std::ranges::max(layers);
}

}  // namespace

PartialRecompute::PartialRecompute(const std::vector<Config>& layouts, const ModelSpec& model,
                                   const RoughModel& rough, const Hardware& hardware)
    : model_(model), rough_(rough), hardware_(hardware) {
  for (const Config& layout : layouts) {
    if (layout.recompute != Recompute::full) varies_recompute_ = true;
    if (layout.pipeline_schedule == PipelineSchedule::zero_bubble) has_zero_bubble_ = true;
  }
}

Config PartialRecompute::with_layers(Config full, int layers) const {
  full.recompute_layers = layers;
  if (has_zero_bubble_ && full.pp > 1) full.pipeline_schedule = PipelineSchedule::zero_bubble;
  return full;
}

std::optional<Config> PartialRecompute::guess(const Config& full, double spare_bytes) const {
  if (!varies_recompute_ || full.recompute != Recompute::full || full.recompute_layers ||
      spare_bytes < 0)
    return std::nullopt;
  Config layout = with_layers(full, 0);
  const auto all_bytes = static_cast<double>(rough_.arena_bytes(layout) - rough_.arena_bytes(full));
  if (all_bytes <= spare_bytes) return std::nullopt;
  layout.recompute_layers =
      static_cast<int>(std::ceil(rough_.stage_layers(full) * (1 - spare_bytes / all_bytes)));
  return layout;
}

std::optional<PlannedLayout> PartialRecompute::just_enough(const PlannedLayout& full) const {
  struct Probe {
    int layers;
    std::int64_t excess_bytes;
  };
  const auto excess_of = [&](const StageMemory& memory) {
    return memory.arena_bytes - room_bytes(full.config, hardware_, memory.groups);
  };
  const auto probe = [&](int layers) {
    return Probe{layers,
                 excess_of(fullest_memory_quickly(with_layers(full.config, layers), model_))};
  };
  const int all = most_layers_of_a_stage(full.config, model_);
  Probe too_few = probe(0);
  if (too_few.excess_bytes <= 0) return std::nullopt;
  Probe enough{all, excess_of(full.prediction.stages[full.prediction.fullest])};
  // Each layer saves about as much as the last, so interpolation takes two probes as a rule.
  while (enough.layers - too_few.layers > 1) {
    const double part = static_cast<double>(too_few.excess_bytes) /
                        static_cast<double>(too_few.excess_bytes - enough.excess_bytes);
    const auto more = static_cast<int>(std::ceil(part * (enough.layers - too_few.layers)));
    const Probe next = probe(std::min(too_few.layers + more, enough.layers - 1));
    (next.excess_bytes > 0 ? too_few : enough) = next;
  }
  // The probes had fewer microbatches, which may place a buffer elsewhere.
  for (int layers = enough.layers; layers < std::min(all, enough.layers + 2); ++layers) {
    PlannedLayout layout{with_layers(full.config, layers)};
    layout.prediction = predict(layout.config, model_, hardware_);
    if (layout.prediction.fits) return layout;
  }
  return std::nullopt;
}

}  // namespace parorch
