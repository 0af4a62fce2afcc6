// One training job on one kind of hardware, and its plan.
#pragma once

#include <span>

#include "common/config/resolve.hpp"
#include "common/plan/search.hpp"

namespace parorch {

/// They say how a run starts, which no prediction depends on.
inline constexpr std::array kKeysOfCommands = {"command", "params", "launcher", "measure",
                                               "step_pattern"};

Json without_command(Json keys);

struct PlannedJob {
  const Hardware& hardware;
  Json
      keys;  ///< Those that were given, and those that follow from the hardware. A plan holds them.
  Resolved run;
  bool has_command =
      false;  ///< A program of the user's is to run it, of which the keys say nothing.
};

/// Throws InputError.
PlannedJob job_on(const Hardware& hardware, const Json& given);

struct SearchEffort {
  bool all = false;
  int threads = 1;
  std::size_t most_estimated = kUsualEstimated;
};

struct Plan {
  std::vector<PlannedLayout> layouts;  ///< The best first; never empty.
  std::size_t legal = 0;               ///< How many there were to choose from.

  [[nodiscard]] bool fits() const { return layouts.front().prediction.fits; }
  [[nodiscard]] std::span<const PlannedLayout> fitting() const;
};

/// The legal layouts, all with gradients of one type.
std::vector<Config> layouts_of(const PlannedJob& job);

/// Ranks some of them.
Plan plan_of(const PlannedJob& job, const std::vector<Config>& layouts, const SearchEffort& effort);
/// As layouts_of, but throws InputError if there is none.
std::vector<Config> required_layouts(const PlannedJob& job);
Plan plan_of(const PlannedJob& job, const SearchEffort& effort);

/// As plan_of, but with offload if only that fits and the keys leave it open.
Plan plan_or_offload(const PlannedJob& job, std::vector<Config> layouts,
                     const SearchEffort& effort);

/// Enough of its layouts that corrections could make any the best.
std::vector<PlannedLayout> candidate_layouts(const PlannedJob& job, std::vector<Config> layouts,
                                             SearchEffort effort);

/// Turns a plan in which nothing fits into one with offload, if that helps and the keys leave it
/// open. Returns what to tell the user.
std::string retry_with_offload(Plan& plan, const PlannedJob& job, const SearchEffort& effort);

/// How many ranks would do. `but` follows "Nothing fits on 4 GPUs".
std::string more_ranks_advice(const PlannedJob& job, std::string_view but);

}  // namespace parorch
