// The experts' matmuls on Hopper's pipeline. A cluster takes two neighbouring tiles; where they
// belong to different experts, each block loads all of its own weights.
#include "worker/cuda/hopper/matmuls.hpp"
#include "worker/cuda/hopper/pipeline.cuh"

namespace parorch::cuda::hopper {
namespace {

template <GroupedPass Pass>
struct GroupedProblem {
  CUtensorMap a, b;
  Grouped<Pass> in;
  int n;

  /// Tiles go along the rows of the result, so that those in progress share a few experts'
  /// operands.
  template <class Visit>
  __device__ void for_each_tile(Visit visit) const {
    const int across = (n + kTileColumns - 1) / kTileColumns;
    typename Grouped<Pass>::template Cursor<kTileRows, kCluster> cursor;
    for (int turn = 0, i = blockIdx.x / kCluster;; ++turn, i += gridDim.x / kCluster) {
      const RowTile upper = cursor.seek(in, i / across * kCluster);
      if (upper.expert == in.experts) return;
      auto ahead = cursor;
      const RowTile lower = ahead.seek(in, i / across * kCluster + 1);
      visit(turn, Tile{blockIdx.x % kCluster == 0 ? upper : lower, i % across * kTileColumns,
                       upper.expert == lower.expert});
    }
  }
};

template <class Out>
struct StoreEpilogue {
  GroupedResult<Bf16, Out> result;

  __device__ void prefetch(const TileSlice& /*strip*/) const {}

  __device__ void finish(const TileSlice& strip) const {
    const RowTile& down = strip.tile.down;
    const int c = threadIdx.x % kWarp * kWide;
#pragma unroll 1
    for (int first = 0; first < strip.rows; first += kRowsInFlight) {
      Floats<kWide> values[kRowsInFlight] = {};
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
        if (down.depth > 0) values[r] = load<kWide>(&strip.values[first + r][c]);
      }
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r)
        result.write(down, strip.row - down.row + first + r, strip.column + c, values[r]);
    }
  }
};

template <class Out, GroupedPass Pass>
void launch_grouped(const Grouped<Pass>& in, const op::GroupedMatmul& op,
                    const LaunchContext& context) {
  const GroupedProblem<Pass> problem{
      map_of(context.at(op.a), op.a.count / in.a_columns(), in.a_columns()),
      map_of(context.at(op.b), op.b.count / in.b_columns(), in.b_columns()), in, in.columns()};
  const StoreEpilogue<Out> epilogue{GroupedResult<Bf16, Out>(op, in.columns(), context)};
  launch_clusters<Grouped<Pass>::kAcrossA, Grouped<Pass>::kAcrossB>(
      problem, epilogue, device_attribute(cudaDevAttrMultiProcessorCount) / kCluster,
      context.stream);
}

}  // namespace

bool supports(const op::GroupedMatmul& op) {
  return suits_tensor_cores(op) && device_attribute(cudaDevAttrComputeCapabilityMajor) == 9;
}

void launch(const op::GroupedMatmul& op, const LaunchContext& context) {
  with_pass<Bf16>(op, context,
                  [&](auto in, auto out) { launch_grouped<decltype(out)>(in, op, context); });
}

}  // namespace parorch::cuda::hopper
