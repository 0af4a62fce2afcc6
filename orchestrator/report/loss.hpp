// The loss curves of fine-tunes.
#pragma once

#include "orchestrator/report/figures.hpp"

namespace parorch::report {

/// One for each fine-tune that has a loss, also if it then failed.
std::vector<Figure> loss_figures(const std::vector<RankingGroup>& groups);

}  // namespace parorch::report
