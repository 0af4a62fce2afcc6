// A matmul whose epilogue runs beside the tensor cores. A block stays on its multiprocessor
// and works through 128 × 256 tiles with twelve warps, which is all that the registers allow:
//
//   1 loads ──stages──> 8 multiply ──the finished tile, in bf16──> 3 run the epilogue
//
// so one tile's epilogue, however much memory it moves, overlaps the next tile's matmul. Two
// blocks form a cluster with tiles one above the other, and each loads half of their common b.
#pragma once

#include "worker/cuda/hopper/tile_scheduler.cuh"
#include "worker/cuda/hopper/wgmma.cuh"

namespace parorch::cuda::hopper {

inline constexpr int kTileRows = 128;
inline constexpr int kTileColumns = 256;
inline constexpr int kStages = 3;
inline constexpr int kBlockThreads = 3 * kWarpgroup;
/// The epilogue's warps have 44, 44 and 40 whole rows of a tile.
inline constexpr int kStrips = 3;
inline constexpr int kStripRows = 44;
inline constexpr int kRowsInFlight = 4;

/// A block's share of a turn. A problem has the tensor maps `a` and `b`, the constants `kAcrossA`,
/// `kAcrossB` and `kInputs`, and `for_each_tile(scheduler, loads, visit)`, which calls
/// `visit(turn, tile)`. The tiles of a cluster have the same depth.
struct Tile {
  RowTile down;
  int column;     ///< In the result, and after `down.b`.
  bool shares_b;  ///< With the cluster's other tile.
  int gap = 0;    ///< The right half of its columns lies so much further on.
};

using TileRow = Bf16[kTileColumns + 8];  // The padding spreads the multipliers' stores over banks.

/// An epilogue warp's work: `values` is the matmul from (`row`, `column`) on.
struct TileSlice {
  const TileRow* values;
  int row, column, rows;
  int number;  ///< Within the tile.
  int n;
  const Tile& tile;

  __device__ int64_t index(int r, int c) const { return int64_t{row + r} * n + column + c; }
};

struct Shared {
  struct Stage {
    Box a[kTileRows / kBox], b[kTileColumns / kBox];
  };
  Stage stages[kStages];
  TileRow tile[kTileRows];
  Barrier loaded[kStages], consumed[kStages], finished, drained;
  TileScheduler scheduler;
};

inline constexpr int kSharedBytes = sizeof(Shared) + kBoxAlignment;

template <class Problem>
__device__ void load_tiles(const Problem& problem, Shared& shared) {
  const auto place = [](bool across, int2 from, int outer, int k) {
    return across ? int2{from.x + outer, from.y + k} : int2{from.y + k, from.x + outer};
  };
  Ring<kStages> ring;
  problem.for_each_tile(shared.scheduler, true, [&](int /*turn*/, const Tile& tile) {
    for (int k = 0; k < tile.down.depth; k += kBox, ring.advance()) {
      Shared::Stage& stage = shared.stages[ring.stage];
      Barrier& loaded = shared.loaded[ring.stage];
      shared.consumed[ring.stage].wait(ring.lap - 1);
      loaded.arrive_expecting(sizeof stage);
      const auto b_at = [&](int box) {
        return place(Problem::kAcrossB, tile.down.b, tile.column + box * kBox + box / 2 * tile.gap,
                     k);
      };
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int own = 2 * static_cast<int>(blockIdx.x % kCluster) + i;
        copy_box(stage.a[i], problem.a, place(Problem::kAcrossA, tile.down.a, i * kBox, k), loaded);
        if (tile.shares_b) {
          copy_box_to_both(stage.b[own], problem.b, b_at(own), loaded);
        } else {
          for (const int box : {i, i + 2}) copy_box(stage.b[box], problem.b, b_at(box), loaded);
        }
      }
    }
  });
}

/// `half` is the warpgroup's upper or lower 64 rows.
template <class Problem>
__device__ void multiply_tiles(const Problem& problem, Shared& shared, int half) {
  const unsigned thread = threadIdx.x % kWarpgroup;
  // Both blocks' loaders write to a stage, so both hear that it is free.
  const auto release = [&](int stage) {
    if (thread < kCluster) shared.consumed[stage].arrive_in(thread);
  };
  Accumulators<kTileColumns> sums = {};
  Ring<kStages> ring;
  problem.for_each_tile(shared.scheduler, false, [&](int turn, const Tile& tile) {
    const int depth = tile.down.depth;
    // With nothing to multiply, it only keeps its turns at the barriers.
    if (depth == 0 || half * kBox >= tile.down.rows) {
      for (int k = 0; k < depth; k += kBox, ring.advance()) {
        shared.loaded[ring.stage].wait(ring.lap);
        sync_warpgroup(half);
        release(ring.stage);
      }
      shared.drained.wait(turn - 1);
      shared.finished.arrive();
      return;
    }
    int previous = 0;
    for (int k = 0; k < depth; k += kBox, previous = ring.stage, ring.advance()) {
      const unsigned a = shared_address(shared.stages[ring.stage].a[half]);
      const unsigned b = shared_address(shared.stages[ring.stage].b);
      shared.loaded[ring.stage].wait(ring.lap);
      const auto multiply = [&](unsigned steps) {
        begin_matmuls();
#pragma unroll
        for (unsigned step = 0; step < steps; step += 16) {
          const auto skip = [&](bool across) { return 2 * step * (across ? kBox : 1); };
          start_matmul<Problem::kAcrossA, Problem::kAcrossB, Problem::kInputs>(
              sums, operand_at(a + skip(Problem::kAcrossA)),
              operand_at(b + skip(Problem::kAcrossB)), k > 0 || step > 0);
        }
        commit_matmuls();
      };
      // In fp8, an expert's rows may end halfway through a box.
      if (Problem::kInputs == Inputs::e5m2_by_e4m3 && depth - k <= kBox / 2) {
        multiply(kBox / 2);
      } else {
        multiply(kBox);
      }
      wait_for_matmuls<1>();
      if (k > 0) release(previous);
    }
    wait_for_matmuls<0>();
    pin(sums);
    release(previous);

    shared.drained.wait(turn - 1);
    TileRow* rows = shared.tile + half * kBox + thread / kWarp * 16 + thread % kWarp / 4;
#pragma unroll
    for (int i = 0; i < 128; i += 2) {
      Bf16* target = &rows[i % 4 * 4][i / 4 * 8 + thread % 4 * 2];
      *reinterpret_cast<__nv_bfloat162*>(target) = __floats2bfloat162_rn(sums[i], sums[i + 1]);
    }
    shared.finished.arrive();
  });
}

template <class Problem, class Epilogue>
__device__ void finish_tiles(const Problem& problem, Shared& shared, const Epilogue& epilogue,
                             int number) {
  const int first = number * kStripRows;
  const int rows = min(kStripRows, kTileRows - first);
  problem.for_each_tile(shared.scheduler, false, [&](int turn, const Tile& tile) {
    const TileSlice strip{
        shared.tile + first, tile.down.row + first, tile.column, rows, number, problem.n, tile};
    epilogue.prefetch(strip);
    shared.finished.wait(turn);
    epilogue.finish(strip);
    shared.drained.arrive();
  });
}

/// An epilogue has `prefetch(strip)`, called before the values exist, and `finish(strip)`.
template <class Problem, class Epilogue>
__global__ void __cluster_dims__(kCluster, 1, 1) __launch_bounds__(kBlockThreads, 1)
    matmul_kernel(const __grid_constant__ Problem problem, const Epilogue epilogue) {
  Shared& shared = block_shared<Shared>();
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      shared.loaded[stage].init(1);
      shared.consumed[stage].init(2 * kCluster);
    }
    for (Barrier& claimed : shared.scheduler.claimed) claimed.init(1);
    shared.finished.init(2 * kWarpgroup);
    shared.drained.init(kStrips * kWarp);
  }
  publish_barriers();

  // Through a shuffle, by which the compiler knows that a warp takes one branch.
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) / kWarp, 0);
  if (warp < kStrips) {
    finish_tiles(problem, shared, epilogue, warp);
  } else if (warp == kStrips) {
    if (threadIdx.x % kWarp == 0) load_tiles(problem, shared);
    __syncwarp();
  } else {
    multiply_tiles(problem, shared, warp * kWarp / kWarpgroup - 1);
  }
  sync_cluster();  // The other block may still be arriving at this one's barriers.
}

template <class Problem, class Epilogue>
void launch_clusters(const Problem& problem, const Epilogue& epilogue, unsigned clusters,
                     cudaStream_t stream) {
  const auto kernel = matmul_kernel<Problem, Epilogue>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  kernel<<<kCluster * clusters, kBlockThreads, kSharedBytes, stream>>>(problem, epilogue);
}

}  // namespace parorch::cuda::hopper
