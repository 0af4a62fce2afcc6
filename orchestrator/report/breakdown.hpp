// Where a step's time goes, and what that says about a winner.
#pragma once

#include "orchestrator/report/ranking.hpp"

namespace parorch::report {

/// By Category, averaged over ranks; for a projection, its computation, exposed communication and
/// pipeline bubble. All zero where the record does not say.
std::vector<double> step_parts_ms(const TrainingRecord& record);

/// One sentence, from what the records show. Empty without a winner and a rival.
std::string why_fastest(const Block& block);

}  // namespace parorch::report
