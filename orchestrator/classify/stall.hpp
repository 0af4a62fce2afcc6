// Explains a group in which nothing failed outright and nothing moves.
#pragma once

#include <vector>

#include "orchestrator/classify/evidence.hpp"
#include "orchestrator/classify/verdict.hpp"

namespace parorch {

/// A timeout that names the rank that stopped, if the evidence singles one out, and says where the
/// others wait. `gave_up` are the ranks that said so themselves, or that lost one of those.
Verdict explain_stall(const GroupEvidence& group, const std::vector<int>& gave_up);

}  // namespace parorch
