// A job's layouts in the light of real runs, and the one to run next.
#pragma once

#include "common/plan/time_correction.hpp"

namespace parorch {

class Tuner {
 public:
  /// `layouts` have their uncorrected predictions; it keeps them. `exact_memory` if the runs are
  /// the built-in engine's.
  Tuner(std::span<const PlannedLayout> layouts, const ModelSpec& model, const Hardware& hardware,
        std::span<const Measurement> measurements, bool exact_memory);

  [[nodiscard]] PlannedLayout corrected(std::size_t layout) const;

  /// The fastest that has run.
  [[nodiscard]] std::optional<std::size_t> best() const;

  /// The layout with the largest expected gain over the best, given its chance to fit. None if no
  /// layout is likely to win by more than the noise.
  [[nodiscard]] std::optional<std::size_t> next() const;

  /// "computation × 1.08, network × 2.31, ..."
  [[nodiscard]] const std::string& factors_text() const { return factors_text_; }

 private:
  struct LayoutState {
    TimeCorrection::Posterior time;
    double chance_to_fit = 0;
    bool tried = false, oom = false;
    std::optional<double> measured_ms;  ///< The median of its runs.
  };

  std::span<const PlannedLayout> layouts_;
  const Hardware& hardware_;
  std::vector<LayoutState> outlooks_;
  double memory_factor_ = 1;
  std::string factors_text_;
};

}  // namespace parorch
