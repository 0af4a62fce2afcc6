// Where one layout's memory and time go, and what would help most.
#pragma once

#include "common/plan/causes.hpp"
#include "orchestrator/plan/figures.hpp"

namespace parorch {

struct Explanation {
  PlannedLayout layout;
  CauseTimes time;  ///< They add up to the step.
  /// The best layout that differs in one key, and the best of all, where each is better than the
  /// last.
  std::vector<PlannedLayout> improvements;
  std::string otherwise;  ///< Where it does not fit and no layout does.
};

/// Of the job's config as it stands. Throws InputError if that is no legal layout.
Explanation explain(const PlannedJob& job, const SearchEffort& effort);

std::string explanation_text(const Explanation& explanation, const PlannedJob& job,
                             const TrainingBudget& budget);
Json explanation_json(const Explanation& explanation, const PlannedJob& job,
                      const TrainingBudget& budget);

}  // namespace parorch
