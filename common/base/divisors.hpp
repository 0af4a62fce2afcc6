#pragma once

#include <algorithm>
#include <vector>

namespace parorch {

/// Ascending; none for 0.
inline std::vector<int> divisors(int whole) {
  std::vector<int> found;
  for (int small = 1; small <= whole / small; ++small) {
    if (whole % small != 0) continue;
    found.push_back(small);
    if (small != whole / small) found.push_back(whole / small);
  }
  std::ranges::sort(found);
  return found;
}

}  // namespace parorch
