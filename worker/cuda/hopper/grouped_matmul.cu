// The experts' matmuls on Hopper's pipeline. A cluster takes two neighbouring tiles; where they
// belong to different experts, each block loads all of its own weights.
#include "worker/cuda/hopper/matmuls.hpp"
#include "worker/cuda/hopper/pipeline.cuh"
#include "worker/cuda/kernels/activation.cuh"

namespace parorch::cuda::hopper {
namespace {

template <op::GroupedMatmul::Pass Pass>
struct GroupedProblem {
  CUtensorMap a, b;
  Grouped<Pass> in;
  int n;
  bool gated;  ///< A tile has half its columns from the gate, and the same ones of the up
               ///< projection.

  /// Tiles go along the rows of the result, so that those in progress share a few experts'
  /// operands.
  template <class Visit>
  __device__ void for_each_tile(Visit visit) const {
    const int across = (n + kTileColumns - 1) / kTileColumns;
    const int step = gated ? kTileColumns / 2 : kTileColumns;
    typename Grouped<Pass>::template Cursor<kTileRows, kCluster> cursor;
    for (int turn = 0, i = blockIdx.x / kCluster;; ++turn, i += gridDim.x / kCluster) {
      const RowTile upper = cursor.seek(in, i / across * kCluster);
      if (upper.expert == in.experts) return;
      auto ahead = cursor;
      const RowTile lower = ahead.seek(in, i / across * kCluster + 1);
      visit(turn, Tile{blockIdx.x % kCluster == 0 ? upper : lower, i % across * step,
                       upper.expert == lower.expert, gated ? n / 2 - step : 0});
    }
  }
};

constexpr int kSquaresATile = kStrips + 1;
static_assert(kSquaresATile * op::kSquaresChunk == kTileRows * kTileColumns);

template <class Out>
struct StoreEpilogue {
  GroupedResult<Bf16, Out> result;
  float* squares = nullptr;  ///< Optional, for whole tiles: kSquaresATile sums of squares for each.

  __device__ void prefetch(const TileSlice& /*strip*/) const {}

  __device__ void finish(const TileSlice& strip) const {
    const RowTile& down = strip.tile.down;
    const int c = threadIdx.x % kWarp * kWide;
    float sum = 0;
#pragma unroll 1
    for (int first = 0; first < strip.rows; first += kRowsInFlight) {
      Floats<kWide> values[kRowsInFlight] = {};
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
        if (down.depth > 0) values[r] = load<kWide>(&strip.values[first + r][c]);
      }
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
        const Floats<kWide> stored =
            result.write(down, strip.row - down.row + first + r, strip.column + c, values[r]);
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

/// How many of the strip's rows exist: none, or a multiple of kRowsInFlight.
__device__ int rows_in(const TileSlice& strip) {
  return min(strip.rows, strip.tile.down.row + strip.tile.down.rows - strip.row);
}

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

template <op::GroupedMatmul::Pass Pass, class Epilogue>
void launch_grouped(const op::GroupedMatmul& op, const Epilogue& epilogue,
                    const LaunchContext& context) {
  const Grouped<Pass> in(op, context);
  const GroupedProblem<Pass> problem{
      map_of(context.at(op.a), op.a.count / in.a_columns(), in.a_columns()),
      map_of(context.at(op.b), op.b.count / in.b_columns(), in.b_columns()), in, in.columns(),
      std::is_same_v<Epilogue, SwigluEpilogue>};
  launch_clusters<Grouped<Pass>::kAcrossA, Grouped<Pass>::kAcrossB>(
      problem, epilogue, device_attribute(cudaDevAttrMultiProcessorCount) / kCluster,
      context.stream);
}

template <class Out, op::GroupedMatmul::Pass Pass>
void launch_plain(const Grouped<Pass>& in, const op::GroupedMatmul& op,
                  const LaunchContext& context, float* squares = nullptr) {
  launch_grouped<Pass>(
      op, StoreEpilogue<Out>{GroupedResult<Bf16, Out>(op, in.columns(), context), squares},
      context);
}

}  // namespace

bool supports(const op::GroupedMatmul& op) {
  return suits_tensor_cores(op) && device_attribute(cudaDevAttrComputeCapabilityMajor) == 9;
}

void launch(const op::GroupedMatmul& op, const LaunchContext& context) {
  with_pass<Bf16>(op, context,
                  [&](auto in, auto out) { launch_plain<decltype(out)>(in, op, context); });
}

bool supports(const op::GroupedMatmul& op, const op::Activate& then) {
  return then.gated && then.function == Activation::silu && then.x == op.out && !op.bias &&
         then.columns % kWide == 0 && aligned(then.out) && supports(op);
}

void launch(const op::GroupedMatmul& op, const op::Activate& then, const LaunchContext& context) {
  launch_grouped<op::GroupedMatmul::Pass::forward>(
      op, SwigluEpilogue{context.at<Bf16>(op.out), context.at<Bf16>(then.out)}, context);
}

bool supports(const op::GroupedMatmul& op, const op::ActivateBackward& then) {
  return then.gated && then.function == Activation::silu && then.grad_out == op.out &&
         aligned(then.x) && supports(op);
}

void launch(const op::GroupedMatmul& op, const op::ActivateBackward& then,
            const LaunchContext& context) {
  launch_grouped<op::GroupedMatmul::Pass::input_gradient>(
      op, SwigluBackwardEpilogue{context.at<Bf16>(then.x)}, context);
}

bool supports(const op::GroupedMatmul& op, const op::SumSquares& then) {
  return then.grad == op.out && then.counted.size() == op.out.count &&
         op.outputs % kTileRows == 0 && op.inputs % kTileColumns == 0 && supports(op);
}

void launch(const op::GroupedMatmul& op, const op::SumSquares& then, const LaunchContext& context) {
  with_pass<Bf16>(op, context, [&](auto in, auto out) {
    launch_plain<decltype(out)>(in, op, context, context.at<float>(then.squares));
  });
}

}  // namespace parorch::cuda::hopper
