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

/// The types of a matmul's operands. The kernels move fp8 as if each two were one bf16, so a
/// RowTile counts in pairs along k.
enum class Inputs : std::uint8_t { plain, e4m3, e5m2_by_e4m3 };

template <op::GroupedMatmul::Pass Pass, bool Fp8>
struct Grouped {
  static constexpr bool kForward = Pass == op::GroupedMatmul::Pass::forward;
  static constexpr bool kOfWeights = Pass == op::GroupedMatmul::Pass::weight_gradient;
  static constexpr Inputs kInputs = !Fp8       ? Inputs::plain
                                    : kForward ? Inputs::e4m3
                                               : Inputs::e5m2_by_e4m3;
  static constexpr int kTogether = Fp8 ? 2 : 1;
  /// Whether an operand's rows in memory run across k, and not along it.
  static constexpr bool kAcrossA = kOfWeights && !Fp8;
  static constexpr bool kAcrossB = !kForward && !Fp8;

  const int* offsets;
  int experts, outputs, inputs;
  int64_t a_columns, b_columns;  ///< In memory.

  Grouped(const op::GroupedMatmul& op, const LaunchContext& context)
      : offsets(context.at<int>(op.rows.offsets)),
        experts(op.rows.experts()),
        outputs(op.outputs),
        inputs(op.inputs),
        a_columns((Fp8 && kOfWeights ? op.a.count / outputs
                   : kForward        ? inputs
                                     : outputs) /
                  kTogether),
        b_columns((Fp8 && !kForward ? op.b.count / inputs : inputs) / kTogether) {}

  /// Of the result.
  __host__ __device__ int columns() const { return kForward ? outputs : inputs; }

  /// No fewer than there are tiles of so many rows, in `a`'s room.
  int64_t most_tiles(const Tensor& a, int rows) const {
    return kOfWeights ? experts * ceil_div(outputs, rows)
                      : a.count / kTogether / a_columns / rows + experts;
  }

  /// Walks down the tiles of `Rows` rows. An expert's weight gradient has a multiple of `Cluster`.
  template <int Rows, int Cluster = 1>
  struct Cursor {
    int expert = 0;
    int first = 0;  ///< The expert's first tile.

    /// `index` must not fall from call to call. Past the end, the tile's expert is `experts`.
    __device__ RowTile seek(const Grouped& in, int index) {
      if constexpr (kOfWeights) {
        const int each = (in.outputs + Cluster * Rows - 1) / (Cluster * Rows) * Cluster;
        expert = min(index / each, in.experts);
        if (expert == in.experts) return {expert, 0, 0, {0, 0}, {0, 0}, 0};
        const int row = index % each * Rows;
        const int begin = in.offsets[expert] / kTogether;
        return {expert,
                expert * in.outputs + row,
                min(Rows, in.outputs - row),
                {row, begin},
                {0, begin},
                in.offsets[expert + 1] / kTogether - begin};
      } else {
        const auto depth = static_cast<int>(in.a_columns);
        for (; expert < in.experts; ++expert) {
          const int begin = in.offsets[expert];
          const int end = in.offsets[expert + 1];
          const int row = begin + (index - first) * Rows;
          const int matrix = expert * in.outputs;
          const int2 b{kForward ? matrix : 0, kForward ? 0 : matrix / kTogether};
          if (row < end) return {expert, row, min(Rows, end - row), {row, 0}, b, depth};
          first += (end - begin + Rows - 1) / Rows;
        }
        return {expert, 0, 0, {0, 0}, {0, 0}, depth};
      }
    }
  };
};

/// Where a matmul's sums go.
template <class In, class Out>
struct MatmulResult {
  Out* out;
  const In* bias;
  const Out* addend;
  const float *scale_a, *scale_b;
  int columns;

  template <class Matmul>
  MatmulResult(const Matmul& op, const Tensor& added, int64_t width, const LaunchContext& context)
      : out(context.at<Out>(op.out)),
        bias(context.at<In>(op.bias)),
        addend(context.at<Out>(added)),
        scale_a(context.at<float>(op.scales.a)),
        scale_b(context.at<float>(op.scales.b)),
        columns(static_cast<int>(width)) {}
  MatmulResult(const op::GroupedMatmul& op, int width, const LaunchContext& context)
      : MatmulResult(op, op.accumulate ? op.out : Tensor{}, width, context) {}

  /// What the sums are to be multiplied by before `write`.
  __device__ float scale() const { return scale_a != nullptr ? *scale_a * *scale_b : 1; }

  /// The addend, or zeros. `r` counts within the tile.
  template <int N>
  __device__ Pack<Out, N> fetch(const RowTile& tile, int r, int column) const {
    if (addend == nullptr || r >= tile.rows || column >= columns) return {};
    return load_raw<N>(addend + int64_t{tile.row + r} * columns + column);
  }

  /// Returns what it has stored.
  template <int N>
  __device__ Floats<N> write(const RowTile& tile, int r, int column, Floats<N> sums,
                             const Pack<Out, N>& fetched) const {
    if (r >= tile.rows || column >= columns) return {};
    if (bias != nullptr) sums += load<N>(bias + int64_t{tile.expert} * columns + column);
    sums += widen(fetched);
    const Pack<Out, N> rounded = narrow<Out>(sums);
    store_raw(out + int64_t{tile.row + r} * columns + column, rounded);
    return widen(rounded);
  }
  template <int N>
  __device__ void write(const RowTile& tile, int r, int column, const Floats<N>& sums) const {
    write(tile, r, column, sums, fetch<N>(tile, r, column));
  }
};

/// Calls `call(grouped, Out{})` with the operation's Grouped and the type of its result. Only a
/// weight gradient may have another than `In`.
template <class In, bool Fp8 = false, class Call>
void with_pass(const op::GroupedMatmul& op, const LaunchContext& context, Call call) {
  switch (op.pass) {
    case op::GroupedMatmul::Pass::forward:
      return call(Grouped<op::GroupedMatmul::Pass::forward, Fp8>(op, context), In{});
    case op::GroupedMatmul::Pass::input_gradient:
      return call(Grouped<op::GroupedMatmul::Pass::input_gradient, Fp8>(op, context), In{});
    case op::GroupedMatmul::Pass::weight_gradient:
      return with_type(op.out.type, [&](auto out) {
        call(Grouped<op::GroupedMatmul::Pass::weight_gradient, Fp8>(op, context), out);
      });
  }
}

/// The same for operands in bf16 or fp8.
template <class Call>
void with_tensor_core_pass(const op::GroupedMatmul& op, const LaunchContext& context, Call call) {
  is_fp8(op.a.type) ? with_pass<Bf16, true>(op, context, call) : with_pass<Bf16>(op, context, call);
}

}  // namespace parorch::cuda
