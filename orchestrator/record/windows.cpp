#include "orchestrator/record/windows.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "common/train/step_kinds.hpp"

namespace parorch {
namespace {

/// How many of so many timed steps come after the full warm-up rounds.
int windowed_steps(const Config& config, int timed) {
  return std::max(0, timed - std::max(0, config.full_warm_up_rounds - config.warmup));
}

/// 0 if no whole window was timed.
int window_steps(const Config& config, int timed) {
  for (const int length : {config.select_interval, config.update_interval}) {
    if (length > 0 && length <= windowed_steps(config, timed)) return length;
  }
  return 0;
}

Number median_or_null(const std::vector<double>& ms) {
  return ms.empty() ? Number() : quantile(ms, 0.5);
}

}  // namespace

Sampler window_means(const Config& config) {
  return [config](const std::vector<double>& ms) {
    const auto timed = static_cast<int>(ms.size());
    const int whole = window_steps(config, timed);
    const int length = whole > 0 ? whole : timed;
    const int used = whole > 0 ? windowed_steps(config, timed) / whole * whole : timed;
    std::vector<double> means;
    for (auto first = ms.end() - used; first != ms.end(); first += length)
      means.push_back(std::reduce(first, first + length) / length);
    return means;
  };
}

void add_window_times(TrainingRecord& record, const std::vector<Round>& rounds,
                      const Config& config) {
  std::vector<double> accumulating;
  std::vector<double> updating;
  std::vector<double> selecting;
  int timed = 0;
  for (const Round& round : rounds) {
    for (const GroupOutcome& copy : round.copies) {
      timed = 0;
      for (const auto& [number, step] : group_steps(copy)) {
        if (number < config.warmup || !step.ms) continue;
        ++timed;
        const StepKinds kinds = step_kinds_of(config, number);
        if ((kinds & kWarmsUp) != 0) continue;
        ((kinds & kSelects) != 0        ? selecting
         : (kinds & kClosesWindow) != 0 ? updating
                                        : accumulating)
            .push_back(*step.ms);
      }
    }
  }
  const int length = window_steps(config, timed);
  Number stall_ms;
  if (!accumulating.empty() && !updating.empty())
    stall_ms = std::max(0.0, quantile(updating, 0.5) - quantile(accumulating, 0.5));
  record.zenflow = recorded::ZenFlow{.window_steps = length > 0 ? length : Count(),
                                     .accumulate_ms = median_or_null(accumulating),
                                     .update_ms = median_or_null(updating),
                                     .select_ms = median_or_null(selecting),
                                     .stall_ms = stall_ms};
  if (length > 0) return;
  record.notes.edit().emplace_back(fmt::format(
      "no whole window of {} steps was timed, so the speed is not ZenFlow's; raise --steps",
      config.update_interval));
}

}  // namespace parorch
