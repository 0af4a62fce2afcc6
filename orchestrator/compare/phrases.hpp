// Times, counts and changes in words.
#pragma once

#include "orchestrator/compare/comparison.hpp"

namespace parorch::compare {

/// Three digits: "285 s", "0.98 ms", "45.2 us".
std::string format_time(double ms);
/// With its sign.
std::string format_delta(double ms);
/// "66,980".
std::string format_count(double count);
/// "66,980 x 0.98 ms", or only the time where calls were not counted.
std::string format_tally(const Tally& tally);

/// No longer than `width`, and safe for a terminal.
std::string short_name(const std::string& name, std::size_t width = 60);

/// "the same 66,980 calls take 0.98 ms each in A and 5.24 ms in B, 285 s more".
std::string describe(const Change& change, bool may_be_cut_off);

/// Its largest items, described.
std::string describe(const Cause& cause, const Comparison& comparison);

/// Whether either side's absent items may only be cut off.
bool has_table(const Comparison& comparison);

}  // namespace parorch::compare
