// `parorch plan` over several numbers of ranks.
#pragma once

#include <set>

#include "orchestrator/cli/planning.hpp"

namespace parorch {

Json with_ranks(Json keys, int ranks);

/// Among 1, 2, 4 and so on up to a node, and then whole nodes: each count up to 8, and beyond that
/// the powers of two and the counts halfway between.
int fewest_ranks_that_fit(const Hardware& hardware, const Json& keys, const SearchEffort& effort);

std::set<int> read_rank_list(const std::string& text);

/// Prints the best layout for each count, and returns the exit code.
int plan_scaling(const Hardware& hardware, const std::set<int>& counts, const Arguments& arguments,
                 const SearchEffort& effort);

}  // namespace parorch
