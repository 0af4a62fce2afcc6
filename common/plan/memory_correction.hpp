// What real runs say about the memory of layouts that have not run: one factor on the prediction,
// which each peak, each fit and each OOM narrows down.
#pragma once

#include <span>

#include "common/plan/measurement.hpp"
#include "common/plan/predict.hpp"

namespace parorch {

class MemoryCorrection {
 public:
  /// `is_exact` for the built-in engine, whose arena is known to the byte.
  MemoryCorrection(const Hardware& hardware, std::span<const Measurement> measurements,
                   bool is_exact);

  /// The real memory over the predicted.
  [[nodiscard]] double factor() const;

  [[nodiscard]] double chance_to_fit(const Config& layout, const Prediction& prediction) const;

 private:
  /// log(room / need), as predicted.
  [[nodiscard]] double log_headroom(const Config& layout, const Prediction& prediction) const;

  const Hardware& hardware_;
  double layout_spread_;  ///< Of one layout's logarithm, about the factor's.
  std::vector<std::pair<double, double>>
      chances_;  ///< Logarithms of the factor, each with its own.
};

}  // namespace parorch
