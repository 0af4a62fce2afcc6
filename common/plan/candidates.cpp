#include "common/plan/candidates.hpp"

#include <algorithm>

namespace parorch {
namespace {

Candidate candidate_of(Config config, const Estimate& estimate, const Hardware& hardware) {
  const StageMemory& memory = estimate.fullest();
  const std::int64_t safe_bytes =
      room_bytes(config, hardware, memory.groups) - margin_bytes(config, hardware);
  const bool host_has_room = fits_host(config, hardware, memory);
  return {std::move(config), estimate.time.total(), static_cast<double>(memory.arena_bytes),
          host_has_room ? static_cast<double>(safe_bytes) : 0};
}

std::optional<Candidate> with_enough_layers(const Candidate& full, bool zero_bubble,
                                            Estimator& estimator, const Hardware& hardware) {
  const auto with_layers = [&](int layers) {
    Config config = full.config;
    config.recompute_layers = layers;
    if (zero_bubble && config.pp > 1) config.pipeline_schedule = PipelineSchedule::zero_bubble;
    return candidate_of(config, estimator.estimate(config), hardware);
  };
  const int all = estimator.stage_layers(full.config);
  // Our own engine's memory is not known yet, so those near either end are kept.
  const double doubt = stack_of(full.config).is_own() ? kEstimatedMemoryError / 3 : 0;
  if (all < 2 || (1 - doubt) * full.arena_bytes > full.safe_bytes) return std::nullopt;
  const double most_bytes = with_layers(0).arena_bytes;
  if ((1 + doubt) * most_bytes <= full.safe_bytes) return std::nullopt;
  int too_few = 0;
  int enough = all;
  while (enough - too_few > 1) {
    const int layers = (too_few + enough) / 2;
    (with_layers(layers).arena_bytes > full.safe_bytes ? too_few : enough) = layers;
  }
  if (enough == all && doubt == 0) return std::nullopt;
  Candidate partial = with_layers(std::min(enough, all - 1));
  partial.layer_bytes = std::max(1.0, (most_bytes - full.arena_bytes) / all);
  partial.stage_layers = all;
  return partial;
}

}  // namespace

void for_each_candidate(const std::vector<Config>& layouts, Estimator& estimator,
                        const Hardware& hardware,
                        const std::function<void(Candidate, const Estimate&)>& take) {
  // Only the keys that the layouts differ in are free: the others were given.
  const bool varies_layers =
      stack_of(layouts.front()).recompute_layers &&
      std::ranges::any_of(layouts, [](const Config& c) { return c.recompute != Recompute::full; });
  const bool zero_bubble =
      std::ranges::count(layouts, PipelineSchedule::zero_bubble, &Config::pipeline_schedule) > 0;
  for (const Config& layout : layouts) {
    const Estimate estimate = estimator.estimate(layout);
    const Candidate candidate = candidate_of(layout, estimate, hardware);
    take(candidate, estimate);
    if (!varies_layers || layout.recompute != Recompute::full || layout.recompute_layers) continue;
    if (const auto partial = with_enough_layers(candidate, zero_bubble, estimator, hardware))
      take(*partial, estimator.estimate(partial->config));
  }
}

}  // namespace parorch
