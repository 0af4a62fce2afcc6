// LayerNorm and RMSNorm. The backward pass also adds the residual's gradient and sums the
// parameters' gradients, all in one pass over memory.
#include "worker/cuda/kernels/device.cuh"

namespace parorch::cuda {
namespace {

/// One block a row. The second and third reading of the row come from the cache.
template <class T, int N>
__global__ void norm_kernel(const T* __restrict__ x, const T* __restrict__ weight,
                            const T* __restrict__ bias, const T* __restrict__ residual,
                            T* __restrict__ out, float* stats, int columns, float eps,
                            float weight_offset) {
  x += int64_t{blockIdx.x} * columns;
  out += int64_t{blockIdx.x} * columns;
  const auto mean_of = [&](auto term) {
    float sum = 0;
#pragma unroll 2
    for (int i = threadIdx.x * N; i < columns; i += blockDim.x * N) {
      const Floats<N> values = load<N>(x + i);
#pragma unroll
      for (int j = 0; j < N; ++j) sum += term(values[j]);
    }
    return block_reduce(sum) / columns;
  };
  const float mean = bias != nullptr ? mean_of([](float v) { return v; }) : 0;
  const float scale = rsqrtf(mean_of([&](float v) { return (v - mean) * (v - mean); }) + eps);
  if (threadIdx.x == 0) {
    stats[2 * int64_t{blockIdx.x}] = mean;
    stats[2 * int64_t{blockIdx.x} + 1] = scale;
  }
#pragma unroll 2
  for (int i = threadIdx.x * N; i < columns; i += blockDim.x * N) {
    Floats<N> values = load<N>(x + i);
    const Floats<N> gain = load<N>(weight + i);
#pragma unroll
    for (int j = 0; j < N; ++j) values[j] = (values[j] - mean) * scale * (gain[j] + weight_offset);
    if (bias != nullptr) values += load<N>(bias + i);
    if (residual != nullptr) values += load<N>(residual + int64_t{blockIdx.x} * columns + i);
    store(out + i, values);
  }
}

template <class T>
struct BackwardOperands {
  const T *grad_out, *x, *weight, *grad_residual;
  const float* stats;
  T* grad_x;
  float* partial;
  int64_t rows;
  int columns, sums;
  bool rms;
  float weight_offset;
};

/// With g = grad_out · weight and the normalised input h, the gradient is
/// scale · (g - mean(g) - h · mean(g · h)). RMSNorm has no mean(g).
__device__ float input_gradient(float g, float h, float scale, float mean_g, float mean_gh) {
  return scale * (g - mean_g - h * mean_gh);
}

constexpr int kBackwardThreads = 512;
constexpr int kRowsAhead = 3;

/// A thread's share of one row: `Packs` runs of kWide columns.
template <class T, int Packs>
struct RowShare {
  Pack<T, kWide> grad_out[Packs], x[Packs], grad_residual[Packs];
  float mean, scale;

  __device__ static int column(int pack) { return (pack * blockDim.x + threadIdx.x) * kWide; }

  /// All zeros outside the tensor.
  __device__ static RowShare fetch(const BackwardOperands<T>& in, int64_t row) {
    RowShare share{};
    if (row >= in.rows) return share;
    share.mean = in.stats[2 * row];
    share.scale = in.stats[2 * row + 1];
#pragma unroll
    for (int p = 0; p < Packs; ++p) {
      if (column(p) >= in.columns) continue;
      const int64_t i = row * in.columns + column(p);
      share.grad_out[p] = load_raw<kWide>(in.grad_out + i);
      share.x[p] = load_raw<kWide>(in.x + i);
      if (in.grad_residual != nullptr)
        share.grad_residual[p] = load_raw<kWide>(in.grad_residual + i);
    }
    return share;
  }

  /// Registers hold too few rows to keep memory busy, so later ones are sent for by the L2 cache.
  __device__ static void prefetch(const BackwardOperands<T>& in, int64_t row) {
#pragma unroll
    for (int p = 0; p < Packs; ++p) {
      if (row >= in.rows || column(p) >= in.columns) continue;
      for (const T* matrix : {in.grad_out, in.x, in.grad_residual}) {
        if (matrix == nullptr) continue;
        asm volatile("prefetch.global.L2 [%0];" ::"l"(matrix + row * in.columns + column(p)));
      }
    }
  }

  __device__ float normalised(int p, int j) const { return (x[p][j] - mean) * scale; }
};

/// Sums two values over the x axis of a block. `turn` alternates, which saves a barrier a call.
__device__ float2 row_reduce(float a, float b, int turn) {
  __shared__ float2 of_warp[2][kBackwardThreads / kWarp];
  const unsigned warps = blockDim.x / kWarp;
  float2* own_row = of_warp[turn] + threadIdx.y * warps;
  const float2 own{warp_reduce(a), warp_reduce(b)};
  if (threadIdx.x % kWarp == 0) own_row[threadIdx.x / kWarp] = own;
  __syncthreads();
  float2 sum{0, 0};
  for (unsigned w = 0; w < warps; ++w) sum = {sum.x + own_row[w].x, sum.y + own_row[w].y};
  return sum;
}

/// A block works on blockDim.y rows at a time while the next ones load, and keeps its row of
/// `partial` in registers.
template <class T, int Packs>
__global__ void __launch_bounds__(kBackwardThreads)
    norm_backward_kernel(const BackwardOperands<T> in) {
  using Share = RowShare<T, Packs>;
  Pack<T, kWide> weight[Packs] = {};
#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    if (Share::column(p) < in.columns) weight[p] = load_raw<kWide>(in.weight + Share::column(p));
  }
  Floats<kWide> sums[3][Packs] = {};
  const int64_t stride = int64_t{gridDim.x} * blockDim.y;
  int64_t first_row = int64_t{blockIdx.x} * blockDim.y;
  constexpr bool kRoomForNext = Packs == 1;
  Share next = Share::fetch(in, kRoomForNext ? first_row + threadIdx.y : in.rows);
  for (int ahead = 1; ahead < kRowsAhead; ++ahead) {
    Share::prefetch(in, first_row + threadIdx.y + ahead * stride);
  }
  for (int turn = 0; first_row < in.rows; first_row += stride, turn ^= 1) {
    const int64_t row = first_row + threadIdx.y;
    const Share own = kRoomForNext ? next : Share::fetch(in, row);
    if (kRoomForNext) next = Share::fetch(in, row + stride);
    Share::prefetch(in, row + kRowsAhead * stride);
    float sum_g = 0;
    float sum_gh = 0;
#pragma unroll
    for (int p = 0; p < Packs; ++p) {
#pragma unroll
      for (int j = 0; j < kWide; ++j) {
        const auto grad = own.grad_out[p][j];
        const float grad_h = grad * own.normalised(p, j);
        sum_g += grad * (weight[p][j] + in.weight_offset);
        sum_gh += grad_h * (weight[p][j] + in.weight_offset);
        sums[0][p][j] += grad_h;
        sums[1][p][j] += grad;
      }
    }
    const float2 total = row_reduce(in.rms ? 0 : sum_g, sum_gh, turn);
    const float per_column = 1.0F / in.columns;
#pragma unroll
    for (int p = 0; p < Packs; ++p) {
      if (row >= in.rows || Share::column(p) >= in.columns) continue;
      Floats<kWide> grad_x = widen(own.grad_residual[p]);
      sums[2][p] += grad_x;
#pragma unroll
      for (int j = 0; j < kWide; ++j) {
        const float g = own.grad_out[p][j] * (weight[p][j] + in.weight_offset);
        grad_x[j] += input_gradient(g, own.normalised(p, j), own.scale, total.x * per_column,
                                    total.y * per_column);
      }
      store(in.grad_x + row * in.columns + Share::column(p), grad_x);
    }
  }
#pragma unroll
  for (int s = 0; s < 3; ++s) {
#pragma unroll
    for (int p = 0; p < Packs; ++p) {
      if (s >= in.sums) continue;
      const Floats<kWide> sum = column_reduce(sums[s][p]);
      __syncthreads();
      if (threadIdx.y != 0 || Share::column(p) >= in.columns) continue;
      store(in.partial + (int64_t{blockIdx.x} * in.sums + s) * in.columns + Share::column(p), sum);
    }
  }
}

/// For any width: a row at a time, with the sums kept in `partial` itself.
template <class T>
__global__ void any_norm_backward_kernel(const BackwardOperands<T> in) {
  float* sums = in.partial + int64_t{blockIdx.x} * in.sums * in.columns;
  for (int c = threadIdx.x; c < in.columns; c += blockDim.x) {
    for (int s = 0; s < in.sums; ++s) sums[s * in.columns + c] = 0;
  }
  for (int64_t row = blockIdx.x; row < in.rows; row += gridDim.x) {
    const int64_t base = row * in.columns;
    const float scale = in.stats[2 * row + 1];
    const auto h = [&](int c) {
      return (static_cast<float>(in.x[base + c]) - in.stats[2 * row]) * scale;
    };
    const auto grad = [&](int c) { return static_cast<float>(in.grad_out[base + c]); };
    const auto g = [&](int c) {
      return grad(c) * (static_cast<float>(in.weight[c]) + in.weight_offset);
    };
    float sum_g = 0;
    float sum_gh = 0;
    for (int c = threadIdx.x; c < in.columns; c += blockDim.x) {
      sum_g += g(c);
      sum_gh += g(c) * h(c);
    }
    const float mean_g = in.rms ? 0 : block_reduce(sum_g) / in.columns;
    const float mean_gh = block_reduce(sum_gh) / in.columns;
    for (int c = threadIdx.x; c < in.columns; c += blockDim.x) {
      const float passing = in.grad_residual ? static_cast<float>(in.grad_residual[base + c]) : 0;
      sums[c] += grad(c) * h(c);
      if (in.sums > 1) sums[in.columns + c] += grad(c);
      if (in.sums > 2) sums[2 * in.columns + c] += passing;
      in.grad_x[base + c] =
          static_cast<T>(passing + input_gradient(g(c), h(c), scale, mean_g, mean_gh));
    }
  }
}

template <int Packs, class T>
void launch_backward(const BackwardOperands<T>& in, unsigned parts, cudaStream_t stream) {
  dim3 block(static_cast<unsigned>(round_up(ceil_div(in.columns, kWide * Packs), kWarp)));
  while (2 * block.x * block.y <= kBackwardThreads) block.y *= 2;
  norm_backward_kernel<T, Packs><<<parts, block, column_bytes(block, kWide), stream>>>(in);
}

}  // namespace

void launch(const op::Norm& op, const LaunchContext& context) {
  const auto columns = static_cast<int>(op.weight.count);
  const bool wide = columns % kWide == 0 && aligned(op.x, op.weight, op.bias, op.residual, op.out);
  with_type_and_width(op.x.type, wide, [&]<class T>(T, auto n) {
    const auto threads = std::min<int64_t>(round_up(ceil_div(columns, 2 * n), kWarp), 1024);
    norm_kernel<T, n()><<<blocks_for(op.x.count, columns), threads, 0, context.stream>>>(
        context.at<T>(op.x), context.at<T>(op.weight), context.at<T>(op.bias),
        context.at<T>(op.residual), context.at<T>(op.out), context.at<float>(op.stats), columns,
        op.eps, op.weight_offset);
  });
}

void launch(const op::NormBackward& op, const LaunchContext& context) {
  const auto columns = static_cast<int>(op.weight.count);
  const unsigned parts = blocks_for(op.partial.count, int64_t{op.sums} * columns);
  const bool wide = columns % kWide == 0 &&
                    aligned(op.grad_out, op.x, op.weight, op.grad_residual, op.grad_x, op.partial);
  with_type(op.x.type, [&]<class T>(T) {
    const BackwardOperands<T> in{.grad_out = context.at<T>(op.grad_out),
                                 .x = context.at<T>(op.x),
                                 .weight = context.at<T>(op.weight),
                                 .grad_residual = context.at<T>(op.grad_residual),
                                 .stats = context.at<float>(op.stats),
                                 .grad_x = context.at<T>(op.grad_x),
                                 .partial = context.at<float>(op.partial),
                                 .rows = op.x.count / columns,
                                 .columns = columns,
                                 .sums = op.sums,
                                 .rms = op.rms,
                                 .weight_offset = op.weight_offset};
    if (wide && columns <= kBackwardThreads * kWide) {
      launch_backward<1>(in, parts, context.stream);
    } else if (wide && columns <= 2 * kBackwardThreads * kWide) {
      launch_backward<2>(in, parts, context.stream);
    } else {
      any_norm_backward_kernel<<<parts, kBackwardThreads, 0, context.stream>>>(in);
    }
  });
}

}  // namespace parorch::cuda
