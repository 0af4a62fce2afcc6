// What real runs say about the step times of layouts that have not run.
//
// Most of a prediction's error is shared: this cluster's kernels, links or host are slower than the
// profiles say. So a few factors on those are fitted to the runs, each held near 1 by a prior, and
// the estimate carries them to every layout. What they leave unexplained is a Gaussian process over
// the layouts' keys, which also tells how unsure each prediction still is.
#pragma once

#include <array>
#include <span>

#include "common/plan/measurement.hpp"
#include "common/plan/search.hpp"

namespace parorch {

class TimeCorrection {
 public:
  static constexpr std::size_t kFactors = 5;
  using Factors = std::array<double, kFactors>;
  static constexpr std::array<const char*, kFactors> kFactorNames = {
      "computation", "links inside a node", "network", "latency", "host"};

  struct Posterior {
    double step_ms = 0;
    double spread = 0;  ///< The standard deviation of its logarithm.
  };

  /// Learns from the measurements that have a time. It keeps both arguments.
  TimeCorrection(const Hardware& hardware, std::span<const Measurement> measurements);

  /// For layouts of one job, with their uncorrected predictions.
  [[nodiscard]] std::vector<Posterior> beliefs(std::span<const PlannedLayout> layouts,
                                               const ModelSpec& model) const;

  /// How many times as long each of kFactorNames takes.
  [[nodiscard]] Factors factors() const;

 private:
  /// The change in the logarithm of a layout's time that the factors make, and its gradient.
  struct Response {
    double change = 0;
    Factors slopes{};
  };
  struct Run {
    const Measurement* measurement;
    double error;  ///< log(measured / uncorrected)
    Response response;
    double noise;
  };

  [[nodiscard]] std::vector<Response> responses(std::span<const Config* const> layouts,
                                                const ModelSpec& model) const;
  void respond_to_factors();
  void solve();

  const Hardware& hardware_;
  std::vector<Run> runs_;
  Factors logs_{};
  double layout_spread_ = 0;
  std::vector<std::vector<double>> cholesky_;  ///< Of the runs' covariance.
  std::vector<double> weights_;                ///< Its inverse, times their errors.
};

}  // namespace parorch
