// A bf16 matmul whose epilogue runs beside the tensor cores. A block stays on its multiprocessor
// and works through 128 × 256 tiles with twelve warps, which is all that the registers allow:
//
//   1 loads ──stages──> 8 multiply ──the finished tile, in bf16──> 3 run the epilogue
//
// so one tile's epilogue, however much memory it moves, overlaps the next tile's matmul. Two
// blocks form a cluster with tiles one above the other, and each loads half of their common b.
#pragma once

#include "worker/cuda/hopper/instructions.cuh"
#include "worker/cuda/kernels/device.cuh"

namespace parorch::cuda::hopper {

inline constexpr int kBox = 64;
inline constexpr int kTileRows = 128;
inline constexpr int kTileColumns = 256;
inline constexpr int kCluster = 2;
inline constexpr int kStages = 3;
inline constexpr int kWarpgroup = 128;
inline constexpr int kBlockThreads = 3 * kWarpgroup;
/// The epilogue's warps have 44, 44 and 40 whole rows of a tile.
inline constexpr int kStrips = 3;
inline constexpr int kStripRows = 44;
inline constexpr int kRowsInFlight = 4;

struct Problem {
  CUtensorMap a, b;
  int m, n, k;
};

using TileRow = Bf16[kTileColumns + 8];  // The padding spreads the multipliers' stores over banks.

/// An epilogue warp's work: `values` is the matmul from (`row`, `column`) on.
struct TileSlice {
  const TileRow* values;
  int row, column, rows;
  int number;  ///< Within the tile.
  int n;

  __device__ int64_t index(int r, int c) const { return int64_t{row + r} * n + column + c; }
};

struct Shared {
  using Box = Bf16[kBox * kBox];
  struct Stage {
    Box a[kTileRows / kBox], b[kTileColumns / kBox];
  };
  Stage stages[kStages];
  TileRow tile[kTileRows];
  Barrier loaded[kStages], consumed[kStages], finished, drained;
};

/// The swizzle works on address bits, so boxes start on such a boundary.
inline constexpr unsigned kBoxAlignment = 1024;
inline constexpr int kSharedBytes = sizeof(Shared) + kBoxAlignment;

/// Calls `visit(turn, row, column)` for each tile of this block. Tiles go down bands of eight
/// columns, so that those in progress share their operands in the L2 cache.
template <class Visit>
__device__ void for_each_tile(const Problem& problem, Visit visit) {
  constexpr int kBand = 8;
  const int down = problem.m / (kCluster * kTileRows);
  const int across = problem.n / kTileColumns;
  int turn = 0;
  for (int i = blockIdx.x / kCluster; i < down * across; i += gridDim.x / kCluster) {
    const int band = i / (down * kBand) * kBand;
    const int width = min(kBand, across - band);
    const int within = i - band * down;
    visit(turn++, static_cast<int>(within / width * kCluster + blockIdx.x % kCluster) * kTileRows,
          (band + within % width) * kTileColumns);
  }
}

/// Walks the ring of stages.
struct Ring {
  int stage = 0;
  int lap = 0;

  __device__ void advance() {
    if (++stage < kStages) return;
    stage = 0;
    ++lap;
  }
};

template <bool AcrossA, bool AcrossB>
__device__ void load_tiles(const Problem& problem, Shared& shared) {
  const auto place = [](bool across, int outer, int k) {
    return across ? int2{outer, k} : int2{k, outer};
  };
  Ring ring;
  for_each_tile(problem, [&](int /*turn*/, int row, int column) {
    for (int k = 0; k < problem.k; k += kBox, ring.advance()) {
      Shared::Stage& stage = shared.stages[ring.stage];
      Barrier& loaded = shared.loaded[ring.stage];
      shared.consumed[ring.stage].wait(ring.lap - 1);
      loaded.arrive_expecting(sizeof stage);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int own = 2 * static_cast<int>(blockIdx.x % kCluster) + i;
        copy_box(stage.a[i], problem.a, place(AcrossA, row + i * kBox, k), loaded);
        copy_box_to_both(stage.b[own], problem.b, place(AcrossB, column + own * kBox, k), loaded);
      }
    }
  });
}

/// `half` is the warpgroup's upper or lower 64 rows.
template <bool AcrossA, bool AcrossB>
__device__ void multiply_tiles(const Problem& problem, Shared& shared, int half) {
  const unsigned thread = threadIdx.x % kWarpgroup;
  // Both blocks' loaders write to a stage, so both hear that it is free.
  const auto release = [&](int stage) {
    if (thread < kCluster) shared.consumed[stage].arrive_in(thread);
  };
  Accumulators sums = {};
  Ring ring;
  for_each_tile(problem, [&](int turn, int /*row*/, int /*column*/) {
    int previous = 0;
    for (int k = 0; k < problem.k; k += kBox, previous = ring.stage, ring.advance()) {
      const unsigned a = shared_address(shared.stages[ring.stage].a[half]);
      const unsigned b = shared_address(shared.stages[ring.stage].b);
      shared.loaded[ring.stage].wait(ring.lap);
      begin_matmuls();
#pragma unroll
      for (unsigned step = 0; step < kBox; step += 16) {
        const auto skip = [&](bool across) { return 2 * step * (across ? kBox : 1); };
        start_matmul<AcrossA, AcrossB>(sums, operand_at(a + skip(AcrossA)),
                                       operand_at(b + skip(AcrossB)), k > 0 || step > 0);
      }
      commit_matmuls();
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

template <class Epilogue>
__device__ void finish_tiles(const Problem& problem, Shared& shared, const Epilogue& epilogue,
                             int number) {
  const int first = number * kStripRows;
  const int rows = min(kStripRows, kTileRows - first);
  for_each_tile(problem, [&](int turn, int row, int column) {
    const TileSlice strip{shared.tile + first, row + first, column, rows, number, problem.n};
    epilogue.prefetch(strip);
    shared.finished.wait(turn);
    epilogue.finish(strip);
    shared.drained.arrive();
  });
}

/// An epilogue has `prefetch(strip)`, called before the values exist, and `finish(strip)`.
template <bool AcrossA, bool AcrossB, class Epilogue>
__global__ void __cluster_dims__(kCluster, 1, 1) __launch_bounds__(kBlockThreads, 1)
    matmul_kernel(const __grid_constant__ Problem problem, const Epilogue epilogue) {
  extern __shared__ char block_memory[];
  Shared& shared =
      *reinterpret_cast<Shared*>(block_memory + (-shared_address(block_memory) % kBoxAlignment));
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      shared.loaded[stage].init(1);
      shared.consumed[stage].init(2 * kCluster);
    }
    shared.finished.init(2 * kWarpgroup);
    shared.drained.init(kStrips * kWarp);
  }
  publish_barriers();

  // Through a shuffle, by which the compiler knows that a warp takes one branch.
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) / kWarp, 0);
  if (warp < kStrips) {
    finish_tiles(problem, shared, epilogue, warp);
  } else if (warp == kStrips) {
    if (threadIdx.x % kWarp == 0) load_tiles<AcrossA, AcrossB>(problem, shared);
    __syncwarp();
  } else {
    multiply_tiles<AcrossA, AcrossB>(problem, shared, warp * kWarp / kWarpgroup - 1);
  }
  sync_cluster();  // The other block may still be arriving at this one's barriers.
}

}  // namespace parorch::cuda::hopper
