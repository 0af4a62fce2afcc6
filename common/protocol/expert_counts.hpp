// How a rank of the built-in engine reports where its tokens were routed.
#pragma once

namespace parorch::protocol {

/// A figure with {layer, chosen, dropped} for each of the rank's layers that has experts: over all
/// its steps, how many of its tokens chose each expert, and how many choices were dropped in all.
inline constexpr const char* kExpertCountsKey = "expert_counts";

}  // namespace parorch::protocol
