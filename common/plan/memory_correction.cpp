#include "common/plan/memory_correction.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "common/plan/estimate.hpp"

namespace parorch {
namespace {

double normal_below(double deviations) { return std::erfc(-deviations / std::numbers::sqrt2) / 2; }

}  // namespace

MemoryCorrection::MemoryCorrection(const Hardware& hardware,
                                   std::span<const Measurement> measurements, bool is_exact)
    : hardware_(hardware), layout_spread_(is_exact ? 0.003 : 0.06) {
  constexpr int kSteps = 60;
  // A peak may be of one rank only, and allocated or reserved.
  constexpr double kPeakSpread = 0.15;
  // So that no one run rules anything out: another process may have held the memory.
  constexpr double kOutlierChance = 0.01;
  const double spread = is_exact ? 0.003 : 0.1;
  for (int step = -kSteps; step <= kSteps; ++step) {
    const double deviations = step / 7.5;
    chances_.emplace_back(deviations * spread, std::pow(1 + deviations * deviations / 4, -2.5));
  }
  const auto weigh = [&](const auto& likelihood) {
    double total = 0;
    for (auto& [log_factor, chance] : chances_) total += chance *= likelihood(log_factor);
    for (auto& [log_factor, chance] : chances_) chance /= total;
  };
  weigh([](double /*log_factor*/) { return 1; });
  for (const Measurement& run : measurements) {
    if (is_exact || (!run.oom && !run.step_ms)) continue;
    const Prediction prediction = predict_in_stack(run.config, *run.model, hardware);
    const double side = run.oom ? -1 : 1;
    const double room = log_headroom(run.config, prediction);
    weigh([&](double log_factor) {
      return kOutlierChance + normal_below(side * (room - log_factor) / layout_spread_);
    });
    if (run.oom || !run.peak_bytes) continue;
    const double seen = std::log(
        *run.peak_bytes / static_cast<double>(prediction.stages[prediction.fullest].arena_bytes));
    weigh([&](double log_factor) {
      return kOutlierChance + std::exp(-std::pow((seen - log_factor) / kPeakSpread, 2) / 2);
    });
  }
}

double MemoryCorrection::log_headroom(const Config& layout, const Prediction& prediction) const {
  const StageMemory& memory = prediction.stages[prediction.fullest];
  const std::int64_t room = std::max<std::int64_t>(1, room_bytes(layout, hardware_, memory.groups));
  return std::log(static_cast<double>(room) /
                  static_cast<double>(memory.arena_bytes - memory.cached_bytes));
}

double MemoryCorrection::factor() const {
  double mean = 0;
  for (const auto& [log_factor, chance] : chances_) mean += chance * log_factor;
  return std::abs(mean) < 1e-9 ? 1 : std::exp(mean);
}

double MemoryCorrection::chance_to_fit(const Config& layout, const Prediction& prediction) const {
  if (!fits_host(layout, hardware_, prediction.stages[prediction.fullest])) return 0;
  const double room = log_headroom(layout, prediction);
  // Now and then a layout takes far less than predicted, or far more.
  constexpr double kFarOff = 0.03;
  double sum = 0;
  for (const auto& [log_factor, chance] : chances_) {
    const double deviations = (room - log_factor) / layout_spread_;
    sum += chance *
           ((1 - kFarOff) * normal_below(deviations) + kFarOff * normal_below(deviations / 8));
  }
  return sum;
}

}  // namespace parorch
