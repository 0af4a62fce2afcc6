// What users ask of a predicted step: throughput, MFU, and the days and cost of a whole training.
#pragma once

#include "common/config/options.hpp"
#include "orchestrator/plan/job.hpp"

namespace parorch {

struct TrainingBudget {
  std::optional<double> tokens;
  std::optional<double> price;  ///< Of one GPU-hour.
};

/// From --train-tokens and --price. Throws InputError.
TrainingBudget read_budget(const Options& options);

struct LayoutFigures {
  double low_ms = 0, high_ms = 0;
  double tokens_per_s = 0;
  std::optional<double> mfu, days, cost;
};

LayoutFigures figures_of(const PlannedLayout& layout, const PlannedJob& job,
                         const TrainingBudget& budget);

/// An entry of `plan --json`.
Json layout_json(const PlannedLayout& layout, const PlannedJob& job, const TrainingBudget& budget);

/// "812 ms a step (740 to 980), 323k tokens a second, MFU 41%", and the days and cost.
std::string figures_text(const PlannedLayout& layout, const PlannedJob& job,
                         const TrainingBudget& budget);

/// "950", "12.3k", "1.20M".
std::string short_count(double count);

}  // namespace parorch
