// A tune's trials in their order, which its records do not give: trials.csv, and its figure.
#pragma once

#include <filesystem>

#include "orchestrator/report/figures.hpp"

namespace parorch::report {

struct Trial {
  std::string id;           ///< Its record's.
  double predicted_ms = 0;  ///< Given the trials before it.
};
using Tune = std::vector<Trial>;

/// Throws WriteError.
void write_trials(const std::filesystem::path& folder, const Tune& tune);

/// Empty if the folder is no tune's. Throws InputError.
Tune read_trials(const std::filesystem::path& folder);

/// One for each tune that has records among the groups.
std::vector<Figure> trial_figures(const std::vector<Tune>& tunes,
                                  const std::vector<RankingGroup>& groups);

}  // namespace parorch::report
