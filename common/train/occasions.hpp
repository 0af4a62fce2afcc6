// What is special about a step under ZenFlow. After the warm-up rounds, steps come in windows of
// `update_interval`. Without ZenFlow all steps are alike.
#pragma once

#include "common/config/config.hpp"
#include "common/program/program.hpp"

namespace parorch {

inline constexpr Occasions kOpensWindow = 1;
inline constexpr Occasions kClosesWindow = 2;
inline constexpr Occasions kSelects = 4;
inline constexpr Occasions kWarmsUp = 8;  ///< A window of its own, in which no column is kept.

/// `step` counts from 0.
inline Occasions occasions_of(const Config& config, int step) {
  if (config.offload != Offload::zenflow) return 0;
  const int since = step - config.full_warm_up_rounds;
  if (since < 0) return kOpensWindow | kWarmsUp;
  Occasions occasions = 0;
  if (since % config.update_interval == 0) occasions |= kOpensWindow;
  if ((since + 1) % config.update_interval == 0) occasions |= kClosesWindow;
  if (config.select_interval > 0 ? since % config.select_interval == 0 : since == 0)
    occasions |= kSelects;
  return occasions;
}

/// Of the first step of a window that keeps its selection.
inline Occasions usual_occasions(const Config& config) {
  return occasions_of(config, config.full_warm_up_rounds) & ~kSelects;
}

}  // namespace parorch
