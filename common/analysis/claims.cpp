#include "common/analysis/claims.hpp"

#include <algorithm>
#include <queue>

namespace parorch {

std::vector<double> claimed_times(std::span<const Claimant> claimants) {
  struct Level {
    int running = 0;
    double share = 0;  ///< What one that had run all along would have got.
  };
  std::vector<Level> levels;
  std::vector<std::uint32_t> by_start;
  for (std::uint32_t i = 0; i < claimants.size(); ++i) {
    if (claimants[i].end > claimants[i].start) by_start.push_back(i);
    if (claimants[i].level >= levels.size()) levels.resize(claimants[i].level + 1);
  }
  std::ranges::sort(by_start, {}, [&](std::uint32_t i) { return claimants[i].start; });

  std::vector<double> claimed(claimants.size());
  using End = std::pair<double, std::uint32_t>;
  std::priority_queue<End, std::vector<End>, std::greater<>> ends;
  double before = 0;
  const auto pass_edge = [&](double now, std::uint32_t index, int change) {
    const auto first = std::ranges::find_if(levels, &Level::running);
    if (first != levels.end()) first->share += (now - before) / first->running;
    before = now;
    Level& own = levels[claimants[index].level];
    own.running += change;
    claimed[index] -= change * own.share;
  };
  for (auto next = by_start.begin(); next != by_start.end() || !ends.empty();) {
    if (next == by_start.end() || (!ends.empty() && ends.top().first <= claimants[*next].start)) {
      pass_edge(ends.top().first, ends.top().second, -1);
      ends.pop();
    } else {
      pass_edge(claimants[*next].start, *next, 1);
      ends.emplace(claimants[*next].end, *next);
      ++next;
    }
  }
  return claimed;
}

}  // namespace parorch
