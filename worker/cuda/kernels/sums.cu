// Sums in a fixed order, without atomics, so that replicas get the same bits.
#include <bit>

#include "worker/cuda/kernels/device.cuh"

namespace parorch::cuda {
namespace {

/// With `offsets`, blockIdx.y is an expert, who has rows and sums of its own.
template <class In, class Out, int N>
__global__ void column_sum_kernel(const In* x, Out* out, int64_t rows, int64_t columns,
                                  bool accumulate, const int* offsets) {
  if (offsets != nullptr) {
    x += offsets[blockIdx.y] * columns;
    out += blockIdx.y * columns;
    rows = offsets[blockIdx.y + 1] - offsets[blockIdx.y];
  }
  const int64_t column = first_element<N>();
  Floats<N> sum{};
  if (column < columns) {
#pragma unroll 8
    for (int64_t row = threadIdx.y; row < rows; row += blockDim.y) {
      sum += load<N>(x + row * columns + column);
    }
  }
  sum = column_reduce(sum);
  if (threadIdx.y != 0 || column >= columns) return;
  if (accumulate) sum += load<N>(out + column);
  store(out + column, sum);
}

__global__ void sum_kernel(const float* x, float* out, int64_t count, float scale) {
  float sum = 0;
#pragma unroll 16
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x) sum += x[i];
  sum = block_reduce(sum);
  if (threadIdx.x == 0) *out = scale * sum;
}

void launch_column_sums(const op::GroupedColumnSum& op, int groups, const LaunchContext& context) {
  const int64_t columns = op.out.count / groups;
  const int64_t rows = op.x.count / columns / groups;
  // A block owns its columns, so a tall matrix needs narrow blocks to fill the device.
  const auto tall = static_cast<unsigned>(std::clamp<int64_t>(rows / 4, 1, 128));
  const dim3 block(std::max(4U, kThreads / std::bit_floor(tall)), std::bit_floor(tall));
  const bool wide = columns % kWide == 0 && aligned(op.x, op.out);
  with_type(op.out.type, [&]<class Out>(Out) {
    with_type_and_width(op.x.type, wide, [&]<class In>(In, auto n) {
      column_sum_kernel<In, Out, n()>
          <<<dim3(blocks_for(columns, block.x * n), groups), block, column_bytes(block, n),
             context.stream>>>(context.at<In>(op.x), context.at<Out>(op.out), rows, columns,
                               op.accumulate, context.at<int>(op.rows.offsets));
    });
  });
}

}  // namespace

void launch(const op::ColumnSum& op, const LaunchContext& context) {
  launch_column_sums({op.x, op.out, {}, op.accumulate}, 1, context);
}

void launch(const op::GroupedColumnSum& op, const LaunchContext& context) {
  launch_column_sums(op, op.rows.experts(), context);
}

void launch(const op::Sum& op, const LaunchContext& context) {
  sum_kernel<<<1, 1024, 0, context.stream>>>(context.at<float>(op.x), context.at<float>(op.out),
                                             op.x.count, op.scale);
}

}  // namespace parorch::cuda
