#include "worker/cuda/runtime/timer.hpp"

#include <algorithm>

namespace parorch::cuda {

double time_ms(const Work& work, int runs, cudaStream_t stream) {
  const Event start = make_event(true);
  const Event end = make_event(true);
  work();  // Keeps the device busy while the timed ones are queued.
  check(cudaEventRecord(start.get(), stream), "tuning");
  for (int i = 0; i < runs; ++i) work();
  check(cudaEventRecord(end.get(), stream), "tuning");
  check(cudaEventSynchronize(end.get()), "tuning");
  return elapsed_ms(start, end) / runs;
}

std::vector<double> race_ms(const std::vector<Work>& rivals, cudaStream_t stream) {
  constexpr int kRounds = 6;
  constexpr double kTurnMs = 1;
  const double once_ms = std::max(time_ms(rivals.front(), 1, stream), 1e-3);
  const int runs = std::clamp(static_cast<int>(kTurnMs / once_ms), 1, 40);
  std::vector<double> times(rivals.size());
  for (int round = 0; round < kRounds; ++round) {
    for (std::size_t turn = 0; turn < rivals.size(); ++turn) {
      const std::size_t i = round % 2 == 0 ? turn : rivals.size() - 1 - turn;
      times[i] += time_ms(rivals[i], runs, stream) / kRounds;
    }
  }
  return times;
}

}  // namespace parorch::cuda
