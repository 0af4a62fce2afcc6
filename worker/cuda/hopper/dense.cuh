// One whole matmul on Hopper's pipeline, and what its epilogues share.
#pragma once

#include "worker/cuda/hopper/epilogues.cuh"

namespace parorch::cuda::hopper {

__device__ inline int lane() { return static_cast<int>(threadIdx.x % kWarp); }

/// Counters for TileScheduler, one for each launch in turn. Far fewer kernels than this are ever
/// queued between two that run at once.
inline constexpr int kCounters = 4096;
static __device__ unsigned tile_counters[kCounters];
/// In place of a counter: each cluster takes every so many tiles.
inline constexpr int kStaticSchedule = -1;

template <bool AcrossA, bool AcrossB, Inputs Types, bool Gated>
struct Problem {
  static constexpr bool kAcrossA = AcrossA, kAcrossB = AcrossB;
  static constexpr Inputs kInputs = Types;
  CUtensorMap a, b;
  int m, n, k;
  int counter;

  /// Tiles go down bands of eight columns, so that those in progress share their operands in the L2
  /// cache. If `Gated`, a tile has half its columns from the gate, and the same ones of the up
  /// projection.
  template <class Visit>
  __device__ void for_each_tile(TileScheduler& scheduler, bool loads, Visit visit) const {
    constexpr int kBand = 8;
    constexpr int kStep = Gated ? kTileColumns / 2 : kTileColumns;
    const int down = m / (kCluster * kTileRows);
    const int across = n / kTileColumns;
    for (int turn = 0;; ++turn) {
      const int i = counter == kStaticSchedule
                        ? static_cast<int>((blockIdx.x + turn * gridDim.x) / kCluster)
                        : scheduler.next(turn, loads, tile_counters + counter, down * across);
      if (i >= down * across) return;
      const int band = i / (down * kBand) * kBand;
      const int width = min(kBand, across - band);
      const int within = i - band * down;
      const int row =
          static_cast<int>(within / width * kCluster + blockIdx.x % kCluster) * kTileRows;
      __builtin_assume(k > 0);
      visit(turn, Tile{{0, row, kTileRows, {row, 0}, {0, 0}, k},
                       (band + within % width) * kStep,
                       true,
                       Gated ? n / 2 - kStep : 0});
    }
  }
};

/// Asks the L2 cache for kRowsInFlight of the strip's rows, if it has them.
template <class... T>
__device__ void prefetch_rows(const TileSlice& strip, int first, const T*... matrices) {
  if (lane() != 0 || first >= strip.rows) return;
#pragma unroll 1
  for (int r = first; r < first + kRowsInFlight; ++r) {
    (prefetch_to_l2(matrices + strip.index(r, 0), sizeof(T) * kTileColumns), ...);
  }
}

/// The operations keep a partial sum for every 32 rows, so a tile has one more than it has strips.
inline constexpr int kRowsToASum = op::GeluBackward::kRowsToASum;

/// Calls `write(i, sum)` for the strip's partial sum, numbered down the matrix, and for the spare.
template <class Sum, class Write>
__device__ void write_sum(const TileSlice& strip, const Sum& sum, Write write) {
  const int first = strip.row / kTileRows * (kTileRows / kRowsToASum);
  write(first + strip.number, sum);
  if (strip.number == 0) write(first + kStrips, Sum{});
}

inline StoreEpilogue<Bf16> storing(const op::Matmul& op, const LaunchContext& context,
                                   float* squares = nullptr) {
  return {{op, op.addend, op.n, context}, squares};
}

inline bool fits(const op::Matmul& matmul, bool transpose_a, bool transpose_b,
                 DType type = DType::bf16) {
  return matmul.a.type == type && matmul.out.type == DType::bf16 &&
         matmul.transpose_a == transpose_a && matmul.transpose_b == transpose_b &&
         matmul.m % (kCluster * kTileRows) == 0 && matmul.n % kTileColumns == 0 &&
         matmul.k * size_of(type) % (2 * kBox) == 0 &&
         aligned(matmul.a, matmul.b, matmul.out, matmul.addend, matmul.bias, matmul.gelu) &&
         is_hopper();
}

inline int next_counter() {
  static int launches = 0;
  return launches = (launches + 1) % kCounters;
}

template <bool TransposeA, bool TransposeB, Inputs Types = Inputs::plain, class Epilogue>
void launch_matmul(const op::Matmul& op, const Epilogue& epilogue, const LaunchContext& context,
                   int counter = next_counter()) {
  const int64_t k = Types == Inputs::plain ? op.k : op.k / 2;
  const Problem<TransposeA, !TransposeB, Types, std::is_same_v<Epilogue, SwigluEpilogue>> problem{
      TransposeA ? map_of(context.at(op.a), k, op.m) : map_of(context.at(op.a), op.m, k),
      TransposeB ? map_of(context.at(op.b), op.n, k) : map_of(context.at(op.b), k, op.n),
      static_cast<int>(op.m),
      static_cast<int>(op.n),
      static_cast<int>(k),
      counter};
  // As few clusters as finish in the same number of rounds, which leaves room for other streams.
  const int64_t pairs = op.m / (kCluster * kTileRows) * (op.n / kTileColumns);
  const int64_t rounds =
      ceil_div(pairs, device_attribute(cudaDevAttrMultiProcessorCount) / kCluster);
  launch_clusters(problem, epilogue, blocks_for(pairs, rounds), context.stream);
}

}  // namespace parorch::cuda::hopper
