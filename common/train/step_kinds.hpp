// What is special about a step under ZenFlow. After the warm-up rounds, steps come in windows of
// `update_interval`. Without ZenFlow all steps are alike.
#pragma once

#include "common/config/config.hpp"
#include "common/program/program.hpp"

namespace parorch {

inline constexpr StepKinds kOpensWindow = 1;
inline constexpr StepKinds kClosesWindow = 2;
inline constexpr StepKinds kSelects = 4;
inline constexpr StepKinds kWarmsUp = 8;  ///< A window of its own, in which no column is kept.

/// `step` counts from 0.
inline StepKinds step_kinds_of(const Config& config, int step) {
  if (config.offload != Offload::zenflow) return 0;
  const int since = step - config.full_warm_up_rounds;
  if (since < 0) return kOpensWindow | kWarmsUp;
  StepKinds step_kinds = 0;
  if (since % config.update_interval == 0) step_kinds |= kOpensWindow;
  if ((since + 1) % config.update_interval == 0) step_kinds |= kClosesWindow;
  if (config.select_interval > 0 ? since % config.select_interval == 0 : since == 0)
    step_kinds |= kSelects;
  return step_kinds;
}

/// Of the first step of a window that keeps its selection.
inline StepKinds usual_step_kinds(const Config& config) {
  return step_kinds_of(config, config.full_warm_up_rounds) & ~kSelects;
}

}  // namespace parorch
