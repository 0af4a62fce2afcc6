#include "common/plan/tuner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "common/plan/memory_correction.hpp"

namespace parorch {
namespace {

/// The mean of max(0, gain + spread · z), for a standard normal z.
double expected_gain(double gain, double spread) {
  const double z = gain / spread;
  return gain * std::erfc(-z / std::numbers::sqrt2) / 2 +
         spread * std::exp(-z * z / 2) * std::numbers::inv_sqrtpi / std::numbers::sqrt2;
}

}  // namespace

Tuner::Tuner(std::span<const PlannedLayout> layouts, const ModelSpec& model,
             const Hardware& hardware, std::span<const Measurement> measurements, bool exact_memory)
    : layouts_(layouts), hardware_(hardware) {
  const TimeCorrection time(hardware, measurements);
  const MemoryCorrection memory(hardware, measurements, exact_memory);
  memory_factor_ = memory.factor();
  for (const TimeCorrection::Posterior& belief : time.beliefs(layouts, model)) {
    const auto& [config, prediction] = layouts[outlooks_.size()];
    LayoutState& outlook =
        outlooks_.emplace_back(LayoutState{belief, memory.chance_to_fit(config, prediction)});
    std::vector<double> times;
    for (const Measurement& run : measurements) {
      if (!run.is_of(config)) continue;
      outlook.tried = true;
      outlook.oom = outlook.oom || run.oom;
      if (run.step_ms) times.push_back(*run.step_ms);
    }
    std::ranges::sort(times);
    if (!times.empty())
      outlook.measured_ms = (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
  }
  for (std::size_t i = 0; i < TimeCorrection::kFactors; ++i)
    factors_text_ +=
        fmt::format("{} × {:.2f}, ", TimeCorrection::kFactorNames.at(i), time.factors().at(i));
  factors_text_ += fmt::format("memory × {:.2f}", memory_factor_);
}

PlannedLayout Tuner::corrected(std::size_t layout) const {
  const auto& [config, plain] = layouts_[layout];
  const LayoutState& outlook = outlooks_[layout];
  std::vector<StageMemory> stages = plain.stages;
  const auto scale = [&](std::int64_t& bytes) {
    bytes = std::llround(static_cast<double>(bytes) * memory_factor_);
  };
  for (StageMemory& stage : stages) {
    scale(stage.arena_bytes);
    scale(stage.cached_bytes);
    std::ranges::for_each(stage.kind_bytes, scale);
  }
  const double step_ms = outlook.measured_ms.value_or(outlook.time.step_ms);
  const double ratio = step_ms / plain.time.step_ms;
  Prediction prediction =
      with_memory_verdict(std::move(stages),
                          {step_ms, ratio * plain.time.exposed_communication_ms,
                           ratio * plain.time.bubble_ms, ratio * plain.time.offload_ms},
                          config, hardware_);
  prediction.time_spread = outlook.time.spread;
  if (outlook.measured_ms || outlook.oom) {
    prediction.fits = outlook.measured_ms.has_value();
    prediction.too_close_to_call = outlook.measured_ms && outlook.oom;
  }
  return {config, std::move(prediction)};
}

std::optional<std::size_t> Tuner::best() const {
  std::optional<std::size_t> best;
  for (std::size_t i = 0; i < outlooks_.size(); ++i) {
    const std::optional<double>& ms = outlooks_[i].measured_ms;
    if (ms && (!best || ms < outlooks_[*best].measured_ms)) best = i;
  }
  return best;
}

std::optional<std::size_t> Tuner::next() const {
  // Gains are logarithms of speed-ups. One within the noise is none.
  constexpr double kNoise = 0.01;
  constexpr double kLeastGain = 1e-4;
  constexpr double kLeastChance = 0.002;
  const std::optional<std::size_t> fastest = best();
  std::optional<std::size_t> next;
  double most = fastest ? kLeastGain : 0;
  for (std::size_t i = 0; i < outlooks_.size(); ++i) {
    const LayoutState& outlook = outlooks_[i];
    if (outlook.tried || outlook.chance_to_fit < kLeastChance) continue;
    // Until one has run, all that is unsure is shared, so speed alone counts.
    double worth = std::pow(outlook.time.step_ms, -4);
    if (fastest) {
      const double best_ms = outlooks_[*fastest].measured_ms.value_or(0);
      worth = expected_gain(std::log(best_ms / outlook.time.step_ms) - kNoise, outlook.time.spread);
    }
    if (worth * outlook.chance_to_fit <= most) continue;
    most = worth * outlook.chance_to_fit;
    next = i;
  }
  return next;
}

}  // namespace parorch
