// A plan as text.
#pragma once

#include "orchestrator/plan/figures.hpp"

namespace parorch {

/// The stack that a prediction is for, or "the built-in engine".
std::string engine_of(const Config& config);

/// "llama3-8b on 8 × H100 (85.0 GB), global batch 32, seq 4096, ...".
std::string job_heading(const PlannedJob& job, const Config& layout);

std::string layout_table(std::span<const PlannedLayout> layouts, const PlannedJob& job,
                         const TrainingBudget& budget);

/// The best layout on some number of ranks.
struct ScalingRow {
  PlannedJob job;
  std::optional<PlannedLayout> best;  ///< None if no layout is legal.
};

std::string scaling_table(std::span<const ScalingRow> rows, const TrainingBudget& budget);

}  // namespace parorch
