// A dynamic persistent tile scheduler: clusters claim tiles from a counter as they come for them.
// So a cluster that starts late, because another stream's kernel has its multiprocessors, holds
// nothing up.
#pragma once

#include "worker/cuda/hopper/instructions.cuh"

namespace parorch::cuda::hopper {

inline constexpr int kCluster = 2;

/// In shared memory: the tiles that a cluster has claimed.
struct TileScheduler {
  /// More than the turns by which a loader can be ahead of an epilogue.
  static constexpr int kSlots = 8;
  Barrier claimed[kSlots];
  int numbers[kSlots];

  /// The cluster's next of `tiles`; `tiles` or more if none is left. Its first block's loader
  /// claims it, and the last claim leaves the counter at 0. Claiming earlier is no faster.
  __device__ int next(int turn, bool loads, unsigned* counter, int tiles) {
    const int slot = turn % kSlots;
    if (loads) claimed[slot].arrive_expecting(sizeof(int));
    if (loads && blockIdx.x % kCluster == 0) {
      const auto number = static_cast<int>(atomicInc(counter, tiles + gridDim.x / kCluster - 1));
      for (int block = 0; block < kCluster; ++block)
        claimed[slot].send_to(block, &numbers[slot], number);
    }
    claimed[slot].wait(turn / kSlots);
    // Through a shuffle, by which the compiler knows that a warp stays together.
    return loads ? numbers[slot] : __shfl_sync(kAllLanes, numbers[slot], 0);
  }
};

}  // namespace parorch::cuda::hopper
