// The experts' matmuls on Hopper's pipeline. A cluster takes two neighbouring tiles; where they
// belong to different experts, each block loads all of its own weights.
#include "worker/cuda/hopper/epilogues.cuh"
#include "worker/cuda/hopper/matmuls.hpp"

namespace parorch::cuda::hopper {
namespace {

template <class Layout>
struct GroupedProblem {
  static constexpr bool kAcrossA = Layout::kAcrossA, kAcrossB = Layout::kAcrossB;
  static constexpr Inputs kInputs = Layout::kInputs;
  CUtensorMap a, b;
  Layout in;
  int n;
  bool gated;  ///< A tile has half its columns from the gate, and the same ones of the up
               ///< projection.

  /// Tiles go along the rows of the result, so that those in progress share a few experts'
  /// operands.
  template <class Visit>
  __device__ void for_each_tile(TileScheduler& /*scheduler*/, bool /*loads*/, Visit visit) const {
    const int across = (n + kTileColumns - 1) / kTileColumns;
    const int step = gated ? kTileColumns / 2 : kTileColumns;
    typename Layout::template Cursor<kTileRows, kCluster> cursor;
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

template <class Layout, class Epilogue>
void launch_grouped(const Layout& in, const op::GroupedMatmul& op, const Epilogue& epilogue,
                    const LaunchContext& context) {
  const auto map = [&](const Tensor& operand, int64_t columns) {
    return map_of(context.at(operand), operand.count / Layout::kTogether / columns, columns);
  };
  const GroupedProblem<Layout> problem{map(op.a, in.a_columns), map(op.b, in.b_columns), in,
                                       in.columns(), std::is_same_v<Epilogue, SwigluEpilogue>};
  launch_clusters(problem, epilogue, device_attribute(cudaDevAttrMultiProcessorCount) / kCluster,
                  context.stream);
}

void launch_plain(const op::GroupedMatmul& op, float* squares, const LaunchContext& context) {
  with_tensor_core_pass(op, context, [&]<class Out>(auto in, Out) {
    launch_grouped(in, op, StoreEpilogue<Out>{{op, in.columns(), context}, squares}, context);
  });
}

}  // namespace

bool supports(const op::GroupedMatmul& op) { return suits_tensor_cores(op) && is_hopper(); }

void launch(const op::GroupedMatmul& op, const LaunchContext& context) {
  launch_plain(op, nullptr, context);
}

bool supports(const op::GroupedMatmul& op, const op::Activate& then) {
  return is_swiglu(then) && then.x == op.out && !op.bias && aligned(then.out) &&
         !is_fp8(op.a.type) && supports(op);
}

void launch(const op::GroupedMatmul& op, const op::Activate& then, const LaunchContext& context) {
  launch_grouped(Grouped<op::GroupedMatmul::Pass::forward, false>(op, context), op,
                 SwigluEpilogue{context.at<Bf16>(op.out), context.at<Bf16>(then.out)}, context);
}

bool supports(const op::GroupedMatmul& op, const op::ActivateBackward& then) {
  return is_swiglu(then) && then.grad_out == op.out && !is_fp8(op.a.type) && supports(op);
}

void launch(const op::GroupedMatmul& op, const op::ActivateBackward& then,
            const LaunchContext& context) {
  launch_grouped(Grouped<op::GroupedMatmul::Pass::input_gradient, false>(op, context), op,
                 SwigluBackwardEpilogue{context.at<Bf16>(then.x)}, context);
}

bool supports(const op::GroupedMatmul& op, const op::SumSquares& then) {
  return then.grad == op.out && then.counted.size() == op.out.count &&
         op.outputs % kTileRows == 0 && op.inputs % kTileColumns == 0 && supports(op);
}

void launch(const op::GroupedMatmul& op, const op::SumSquares& then, const LaunchContext& context) {
  launch_plain(op, context.at<float>(then.squares), context);
}

}  // namespace parorch::cuda::hopper
