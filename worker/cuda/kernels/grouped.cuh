// How the kernels of op::GroupedMatmul find their tiles. The experts' rows are known only on the
// device, so the tiles down the result are numbered through all experts, and a block looks its own
// up.
#pragma once

#include "worker/cuda/kernels/device.cuh"

namespace parorch::cuda {

/// Some rows of the result. `a` and `b` say where its operands start: x across k, and y along it.
struct RowTile {
  int expert = 0;
  int row = 0;
  int rows = 0;  ///< Not above 0 for a tile that only makes up a cluster.
  int2 a = {0, 0};
  int2 b = {0, 0};
  int depth = 0;
};

template <op::GroupedMatmul::Pass Pass>
struct Grouped {
  /// Whether an operand's rows in memory run across k, and not along it.
  static constexpr bool kAcrossA = Pass == op::GroupedMatmul::Pass::weight_gradient;
  static constexpr bool kAcrossB = Pass != op::GroupedMatmul::Pass::forward;

  const int* offsets;
  int experts, outputs, inputs;

  Grouped(const op::GroupedMatmul& op, const LaunchContext& context)
      : offsets(context.at<int>(op.rows.offsets)),
        experts(op.rows.experts()),
        outputs(op.outputs),
        inputs(op.inputs) {}

  /// Of the result, of a, and of b.
  __host__ __device__ int columns() const {
    return Pass == op::GroupedMatmul::Pass::forward ? outputs : inputs;
  }
  __host__ __device__ int a_columns() const {
    return Pass == op::GroupedMatmul::Pass::forward ? inputs : outputs;
  }
  __host__ __device__ int b_columns() const { return inputs; }

  /// No fewer than there are tiles of so many rows, in `a`'s room.
  int64_t most_tiles(const Tensor& a, int rows) const {
    return kAcrossA ? experts * ceil_div(outputs, rows) : a.count / a_columns() / rows + experts;
  }

  /// Walks down the tiles of `Rows` rows. An expert's weight gradient has a multiple of `Cluster`.
  template <int Rows, int Cluster = 1>
  struct Cursor {
    int expert = 0;
    int first = 0;  ///< The expert's first tile.

    /// `index` must not fall from call to call. Past the end, the tile's expert is `experts`.
    __device__ RowTile seek(const Grouped& in, int index) {
      if constexpr (kAcrossA) {
        const int each = (in.outputs + Cluster * Rows - 1) / (Cluster * Rows) * Cluster;
        expert = min(index / each, in.experts);
        if (expert == in.experts) return {expert, 0, 0, {0, 0}, {0, 0}, 0};
        const int row = index % each * Rows;
        const int begin = in.offsets[expert];
        return {
            expert,     expert * in.outputs + row,     min(Rows, in.outputs - row), {row, begin},
            {0, begin}, in.offsets[expert + 1] - begin};
      } else {
        for (; expert < in.experts; ++expert) {
          const int begin = in.offsets[expert];
          const int end = in.offsets[expert + 1];
          const int row = begin + (index - first) * Rows;
          const int matrix = expert * in.outputs;
          const int2 b{kAcrossB ? 0 : matrix, kAcrossB ? matrix : 0};
          if (row < end) return {expert, row, min(Rows, end - row), {row, 0}, b, in.a_columns()};
          first += (end - begin + Rows - 1) / Rows;
        }
        return {expert, 0, 0, {0, 0}, {0, 0}, in.a_columns()};
      }
    }
  };
};

/// Where a grouped matmul's sums go.
template <class In, class Out>
struct GroupedResult {
  Out* out;
  const In* bias;
  int columns;
  bool accumulate;

  GroupedResult(const op::GroupedMatmul& op, int width, const LaunchContext& context)
      : out(context.at<Out>(op.out)),
        bias(context.at<In>(op.bias)),
        columns(width),
        accumulate(op.accumulate) {}

  /// `r` counts within the tile. Returns what it has stored.
  template <int N>
  __device__ Floats<N> write(const RowTile& tile, int r, int column, Floats<N> sums) const {
    if (r >= tile.rows || column >= columns) return {};
    Out* target = out + int64_t{tile.row + r} * columns + column;
    if (bias != nullptr) sums += load<N>(bias + int64_t{tile.expert} * columns + column);
    if (accumulate) sums += load<N>(target);
    const Pack<Out, N> rounded = narrow<Out>(sums);
    store_raw(target, rounded);
    return widen(rounded);
  }
};

/// Calls `call(grouped, Out{})` with the operation's Grouped and the type of its result. Only a
/// weight gradient may have another than `In`.
template <class In, class Call>
void with_pass(const op::GroupedMatmul& op, const LaunchContext& context, Call call) {
  switch (op.pass) {
    case op::GroupedMatmul::Pass::forward:
      return call(Grouped<op::GroupedMatmul::Pass::forward>(op, context), In{});
    case op::GroupedMatmul::Pass::input_gradient:
      return call(Grouped<op::GroupedMatmul::Pass::input_gradient>(op, context), In{});
    case op::GroupedMatmul::Pass::weight_gradient:
      return with_type(op.out.type, [&](auto out) {
        call(Grouped<op::GroupedMatmul::Pass::weight_gradient>(op, context), out);
      });
  }
}

}  // namespace parorch::cuda
