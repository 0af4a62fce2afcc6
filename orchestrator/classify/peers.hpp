// What the ranks' messages say of each other, where the one that complains is not the one at fault.
#pragma once

#include <optional>
#include <vector>

#include "orchestrator/classify/rank_outcome.hpp"
#include "orchestrator/classify/verdict.hpp"

namespace parorch {

/// Ranks that called different collectives, or the same with other sizes: a `timeout` if a watchdog
/// ended them, else a `crash`. It names the rank that is alone against the others.
std::optional<Verdict> from_mismatch(const GroupEvidence& group,
                                     const std::vector<RankOutcome>& outcomes);

/// The end of a failed link that is at fault, if the evidence tells it from the end that noticed.
std::optional<Verdict> from_failed_link(const GroupEvidence& group,
                                        const std::vector<RankOutcome>& outcomes);

}  // namespace parorch
