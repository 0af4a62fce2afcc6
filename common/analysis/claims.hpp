// Shares a timeline out among things that overlap, so that each moment counts once.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace parorch {

struct Claimant {
  double start = 0;
  double end = 0;
  std::uint8_t level = 0;
};

/// The time that counts for each. A moment goes to those of the lowest level that run in it, in
/// equal parts.
std::vector<double> claimed_times(std::span<const Claimant> claimants);

}  // namespace parorch
