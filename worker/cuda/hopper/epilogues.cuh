// The epilogues that dense and grouped matmuls have in common.
#pragma once

#include "worker/cuda/hopper/pipeline.cuh"
#include "worker/cuda/kernels/activation.cuh"

namespace parorch::cuda::hopper {

/// How many of the strip's rows exist: none, or a multiple of kRowsInFlight.
__device__ inline int rows_in(const TileSlice& strip) {
  return min(strip.rows, strip.tile.down.row + strip.tile.down.rows - strip.row);
}

inline constexpr int kSquaresATile = kStrips + 1;
static_assert(kSquaresATile * op::kSquaresChunk == kTileRows * kTileColumns);

template <class Out>
struct StoreEpilogue {
  MatmulResult<Bf16, Out> result;
  float* squares = nullptr;  ///< Optional, for whole tiles: kSquaresATile sums of squares for each.

  __device__ void prefetch(const TileSlice& strip) const {
    if (result.addend == nullptr) return;
    const unsigned bytes = sizeof(Out) * min(kTileColumns, strip.n - strip.column);
    for (int r = threadIdx.x % kWarp; r < rows_in(strip); r += kWarp)
      prefetch_to_l2(result.addend + strip.index(r, 0), bytes);
  }

  __device__ void finish(const TileSlice& strip) const {
    const RowTile& down = strip.tile.down;
    const int c = threadIdx.x % kWarp * kWide;
    const float scale = result.scale();
    float sum = 0;
#pragma unroll 1
    for (int first = 0; first < strip.rows; first += kRowsInFlight) {
      const int row = strip.row - down.row + first;
      Floats<kWide> values[kRowsInFlight] = {};
      Pack<Out, kWide> addends[kRowsInFlight];
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
        addends[r] = result.template fetch<kWide>(down, row + r, strip.column + c);
        if (down.depth > 0) values[r] = load<kWide>(&strip.values[first + r][c]);
      }
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
        values[r] *= scale;
        const Floats<kWide> stored =
            result.write(down, row + r, strip.column + c, values[r], addends[r]);
        if (squares != nullptr) sum += dot(stored, stored);
      }
    }
    if (squares == nullptr || down.rows <= 0) return;
    sum = warp_reduce(sum);
    float* own = squares + (int64_t{down.row} / kTileRows * strip.n + strip.column) / kTileColumns *
                               kSquaresATile;
    if (c == 0) own[strip.number] = sum;
    if (c == 0 && strip.number == 0) own[kStrips] = 0;
  }
};

struct SwigluEpilogue {
  Bf16 *projected, *activated;

  __device__ void prefetch(const TileSlice& /*strip*/) const {}

  /// Each half of the warp has a row.
  __device__ void finish(const TileSlice& strip) const {
    const int columns = strip.n / 2;
    const int c = threadIdx.x % (kWarp / 2) * kWide;
    if (strip.column + c >= columns) return;
    const int rows = rows_in(strip);
#pragma unroll 2
    for (int r = threadIdx.x % kWarp / (kWarp / 2); r < rows; r += 2) {
      const auto gate = load_raw<kWide>(&strip.values[r][c]);
      const auto up = load_raw<kWide>(&strip.values[r][kTileColumns / 2 + c]);
      store_raw(projected + strip.index(r, c), gate);
      store_raw(projected + strip.index(r, columns + c), up);
      Floats<kWide> out;
#pragma unroll
      for (int j = 0; j < kWide; ++j)
        out[j] = curve_at<Bf16, Activation::silu>(gate[j]).value * up[j];
      store(activated + int64_t{strip.row + r} * columns + strip.column + c, out);
    }
  }
};

/// The matmul's own result is not stored.
struct SwigluBackwardEpilogue {
  Bf16* projected;

  __device__ Bf16* gate_at(const TileSlice& strip, int r) const {
    return projected + int64_t{strip.row + r} * 2 * strip.n + strip.column;
  }

  __device__ void prefetch(const TileSlice& strip) const {
    const unsigned bytes = sizeof(Bf16) * min(kTileColumns, strip.n - strip.column);
    for (int r = 0; threadIdx.x % kWarp == 0 && r < rows_in(strip); ++r) {
      prefetch_to_l2(gate_at(strip, r), bytes);
      prefetch_to_l2(gate_at(strip, r) + strip.n, bytes);
    }
  }

  __device__ void finish(const TileSlice& strip) const {
    const int c = threadIdx.x % kWarp * kWide;
    const int rows = strip.column + c < strip.n ? rows_in(strip) : 0;
    Pack<Bf16, kWide> gates[kRowsInFlight], ups[kRowsInFlight];
    const auto fetch = [&](int row, int r) {
      if (row >= rows) return;
      gates[r] = load_raw<kWide>(gate_at(strip, row) + c);
      ups[r] = load_raw<kWide>(gate_at(strip, row) + strip.n + c);
    };
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) fetch(r, r);
#pragma unroll 1
    for (int first = 0; first < rows; first += kRowsInFlight) {
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
        Floats<kWide> gate = widen(gates[r]);
        Floats<kWide> up = widen(ups[r]);
        fetch(first + kRowsInFlight + r, r);
        const auto grad = load_raw<kWide>(&strip.values[first + r][c]);
#pragma unroll
        for (int j = 0; j < kWide; ++j) {
          const Curve curve = curve_at<Bf16, Activation::silu>(gate[j]);
          gate[j] = grad[j] * up[j] * curve.slope;
          up[j] = grad[j] * curve.value;
        }
        store(gate_at(strip, first + r) + c, gate);
        store(gate_at(strip, first + r) + strip.n + c, up);
      }
    }
  }
};

/// Whether the two SwiGLU epilogues do this activation.
template <class Activate>
bool is_swiglu(const Activate& op) {
  return op.gated && op.function == Activation::silu && op.columns % kWide == 0 && aligned(op.x);
}

}  // namespace parorch::cuda::hopper
