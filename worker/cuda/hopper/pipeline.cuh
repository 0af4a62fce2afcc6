// A bf16 matmul whose epilogue runs beside the tensor cores. A block stays on its multiprocessor
// and works through 128 × 256 tiles with twelve warps, which is all that the registers allow:
//
//   1 loads ──stages──> 8 multiply ──the finished tile, in bf16──> 3 run the epilogue
//
// so one tile's epilogue, however much memory it moves, overlaps the next tile's matmul. Two
// blocks form a cluster with tiles one above the other, and each loads half of their common b.
#pragma once

#include <dlfcn.h>

#include <stdexcept>

#include "worker/cuda/hopper/instructions.cuh"
#include "worker/cuda/kernels/grouped.cuh"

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

/// A block's share of a turn. A problem has the tensor maps `a` and `b`, and
/// `for_each_tile(visit)`, which calls `visit(turn, tile)`. The tiles of a cluster have the same
/// depth.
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

template <bool AcrossA, bool AcrossB, class Problem>
__device__ void load_tiles(const Problem& problem, Shared& shared) {
  const auto place = [](bool across, int2 from, int outer, int k) {
    return across ? int2{from.x + outer, from.y + k} : int2{from.y + k, from.x + outer};
  };
  Ring ring;
  problem.for_each_tile([&](int /*turn*/, const Tile& tile) {
    for (int k = 0; k < tile.down.depth; k += kBox, ring.advance()) {
      Shared::Stage& stage = shared.stages[ring.stage];
      Barrier& loaded = shared.loaded[ring.stage];
      shared.consumed[ring.stage].wait(ring.lap - 1);
      loaded.arrive_expecting(sizeof stage);
      const auto b_at = [&](int box) {
        return place(AcrossB, tile.down.b, tile.column + box * kBox + box / 2 * tile.gap, k);
      };
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int own = 2 * static_cast<int>(blockIdx.x % kCluster) + i;
        copy_box(stage.a[i], problem.a, place(AcrossA, tile.down.a, i * kBox, k), loaded);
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
template <bool AcrossA, bool AcrossB, class Problem>
__device__ void multiply_tiles(const Problem& problem, Shared& shared, int half) {
  const unsigned thread = threadIdx.x % kWarpgroup;
  // Both blocks' loaders write to a stage, so both hear that it is free.
  const auto release = [&](int stage) {
    if (thread < kCluster) shared.consumed[stage].arrive_in(thread);
  };
  Accumulators sums = {};
  Ring ring;
  problem.for_each_tile([&](int turn, const Tile& tile) {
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

template <class Problem, class Epilogue>
__device__ void finish_tiles(const Problem& problem, Shared& shared, const Epilogue& epilogue,
                             int number) {
  const int first = number * kStripRows;
  const int rows = min(kStripRows, kTileRows - first);
  problem.for_each_tile([&](int turn, const Tile& tile) {
    const TileSlice strip{
        shared.tile + first, tile.down.row + first, tile.column, rows, number, problem.n, tile};
    epilogue.prefetch(strip);
    shared.finished.wait(turn);
    epilogue.finish(strip);
    shared.drained.arrive();
  });
}

/// An epilogue has `prefetch(strip)`, called before the values exist, and `finish(strip)`.
template <bool AcrossA, bool AcrossB, class Problem, class Epilogue>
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

/// A row-major matrix, to be copied in boxes.
inline CUtensorMap map_of(void* matrix, int64_t rows, int64_t columns) {
  // From the driver at run time, so that the worker still starts on a machine without one.
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuTensorMapEncodeTiled"));
  const cuuint64_t size[] = {static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows)};
  const cuuint64_t row_bytes[] = {sizeof(Bf16) * columns};
  const cuuint32_t box[] = {kBox, kBox};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map{};
  if (encode == nullptr || encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, matrix, size,
                                  row_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                  CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    throw std::runtime_error("the driver refused to describe a matrix to the copy engine");
  }
  return map;
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&value, attribute, device);
  return value;
}

template <bool AcrossA, bool AcrossB, class Problem, class Epilogue>
void launch_clusters(const Problem& problem, const Epilogue& epilogue, unsigned clusters,
                     cudaStream_t stream) {
  const auto kernel = matmul_kernel<AcrossA, AcrossB, Problem, Epilogue>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  kernel<<<kCluster * clusters, kBlockThreads, kSharedBytes, stream>>>(problem, epilogue);
}

}  // namespace parorch::cuda::hopper
