// From timed steps to the figures of a hardware profile.
#pragma once

#include "common/analysis/cost.hpp"

namespace parorch {

/// A step without overlap, as one rank ran it.
struct TimedStep {
  Program program;
  std::vector<double> ms;  ///< By instruction.
};

/// Adds one timing for each kind and shape of computation in the step.
void add_timings(Hardware& hardware, const TimedStep& step);

/// Sets the rates to the best among the timings.
void fit_rates(Hardware& hardware);

/// The line through the smallest and the largest transfers of this kind, each at the rank that
/// waited least. Transfers of a single size keep `latency_us`.
Wire fit_wire(std::span<const TimedStep> ranks, Exchange exchange, double latency_us);

/// Sets the host's two rates, from a step with `offload` optimizer.
void fit_host(Hardware& hardware, const TimedStep& step);

/// Hardware's `nics_per_node`, from one rank's rate alone and while all `on_node` of them send.
int shared_adapters(const Wire& alone, const Wire& together, int on_node);

}  // namespace parorch
