// One rank's part in `parorch comm`, the same on every back end.
#pragma once

#include "worker/backend/interconnect.hpp"
#include "worker/rank/rank.hpp"

namespace parorch {

/// Connects, then times and checks each case and reports it as soon as it is done.
void run_benchmark(Rank& rank, const comm::Benchmark& benchmark, Interconnect& interconnect);

}  // namespace parorch
