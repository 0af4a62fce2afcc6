// Where one rank's step went, from when each of its instructions ran.
#pragma once

#include <span>

#include "common/analysis/category.hpp"
#include "common/base/json.hpp"
#include "common/program/program.hpp"

namespace parorch {

Category category_of(const Op& operation);

/// The record's `breakdown` for this rank, as docs/performance.md describes it. Each moment of the
/// step counts once: computations that overlap share it, and communication or offloaded work gets
/// it only when the device computes nothing. `spans` has one entry for each instruction of the
/// step.
Json break_down(const Program& program, std::span<const Span> spans);

}  // namespace parorch
