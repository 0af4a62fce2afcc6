// The experts' matmuls on any GPU: on the tensor cores in bf16 and fp8, and in plain arithmetic for
// fp32 and for odd sizes. Hopper has a faster kernel of its own.
#include "worker/cuda/kernels/grouped.cuh"
#include "worker/cuda/kernels/mma.cuh"

namespace parorch::cuda {
namespace {

constexpr int kPlainSide = 16;

template <class Layout, class In, class Out>
__global__ void plain_grouped_kernel(const Layout in, const In* a, const In* b,
                                     const MatmulResult<In, Out> result) {
  __shared__ float left[kPlainSide][kPlainSide + 1], right[kPlainSide][kPlainSide + 1];
  const RowTile tile = typename Layout::template Cursor<kPlainSide>().seek(in, blockIdx.x);
  if (tile.rows <= 0) return;
  const int column = blockIdx.y * kPlainSide;
  const auto fill = [&](auto& part, const In* matrix, int64_t stride, bool across, int2 from,
                        int size, int k) {
    const int outer = across ? threadIdx.x : threadIdx.y;
    const int inner = across ? threadIdx.y : threadIdx.x;
    const int2 at{from.x + outer, from.y + k + inner};
    const bool inside = outer < size && k + inner < tile.depth;
    part[outer][inner] =
        inside ? static_cast<float>(matrix[across ? at.y * stride + at.x : at.x * stride + at.y])
               : 0;
  };
  Floats<1> sum{};
  for (int k = 0; k < tile.depth; k += kPlainSide) {
    fill(left, a, in.a_columns, in.kAcrossA, tile.a, tile.rows, k);
    fill(right, b, in.b_columns, in.kAcrossB, {tile.b.x + column, tile.b.y}, in.columns() - column,
         k);
    __syncthreads();
    for (int i = 0; i < kPlainSide; ++i) sum[0] += left[threadIdx.y][i] * right[threadIdx.x][i];
    __syncthreads();
  }
  result.write(tile, threadIdx.y, column + threadIdx.x, sum);
}

/// A block's eight warps each have a square of its 128 × 256 tile. Two stages take 96 KB, which an
/// A40 has.
constexpr int kSquare = 64;
constexpr int kGroupedRows = 2 * kSquare;
constexpr int kGroupedColumns = 4 * kSquare;
constexpr int kDepth = 64;
constexpr int kStageBytes = 2 * kDepth * (kGroupedRows + kGroupedColumns);

/// One stage of an operand, which has `Size` rows or columns of the result.
template <int Size, bool Across>
struct Operand {
  SharedTile<Across ? kDepth : Size, Across ? Size : kDepth> tile;

  __device__ void fetch(const Bf16* matrix, int64_t stride, int2 from, int size, int depth) const {
    tile.template fetch<kThreads>(
        matrix + (Across ? from.y * stride + from.x : from.x * stride + from.y), stride,
        Across ? depth : size, Across ? size : depth);
  }

  /// The 16 × 16 elements from (`outer`, `k`) on, as mma takes its left or its right operand.
  template <bool Left>
  __device__ Fragments fragments(int outer, int k) const {
    const int lane = threadIdx.x % kWarp;
    const int down = Left != Across ? lane % 16 : lane / 16 * 8 + lane % 8;
    const int run = Left != Across ? lane / 16 : lane / 8 % 2;
    return load_fragments<Across>(
        tile.address((Across ? k : outer) + down, (Across ? outer : k) / 8 + run));
  }
};

#define PARORCH_MMA_FP8(left)                                                     \
  asm("mma.sync.aligned.m16n8k32.row.col.f32." left                               \
      ".e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                            \
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b.at[2 * i]), \
        "r"(b.at[2 * i + 1]))

/// fp8's fragments lie as bf16's do, with twice the depth. Where the instruction is missing, the
/// back end has refused fp8.
template <Inputs Types>
__device__ void multiply_add_as(WarpMatrix<kSquare>& sum, int n, const Fragments& a,
                                const Fragments& b) {
  if constexpr (Types == Inputs::plain) multiply_add(sum, n, a, b);
#if __CUDA_ARCH__ >= 890 && CUDART_VERSION >= 12040
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    [[maybe_unused]] float* c = sum.at[n + i];
    if constexpr (Types == Inputs::e4m3) PARORCH_MMA_FP8("e4m3");
    if constexpr (Types == Inputs::e5m2_by_e4m3) PARORCH_MMA_FP8("e5m2");
  }
#else
  if constexpr (Types != Inputs::plain) __trap();
#endif
}
#undef PARORCH_MMA_FP8

template <class Layout, class Out>
__global__ void __launch_bounds__(kThreads)
    mma_grouped_kernel(const Layout in, const Bf16* a, const Bf16* b,
                       const MatmulResult<Bf16, Out> result) {
  using Left = Operand<kGroupedRows, Layout::kAcrossA>;
  using Right = Operand<kGroupedColumns, Layout::kAcrossB>;
  const int across = (in.columns() + kGroupedColumns - 1) / kGroupedColumns;
  const RowTile tile =
      typename Layout::template Cursor<kGroupedRows>().seek(in, blockIdx.x / across);
  if (tile.rows <= 0) return;
  const int column = blockIdx.x % across * kGroupedColumns;
  const int own_row = threadIdx.x / kWarp / 4 * kSquare;
  const int own_column = threadIdx.x / kWarp % 4 * kSquare;
  const auto left = [](int k) { return Left{{shared_address(k / kDepth % 2 * kStageBytes)}}; };
  const auto right = [&](int k) { return Right{{left(k).tile.start + 2 * kDepth * kGroupedRows}}; };
  const auto fetch = [&](int k) {
    if (k >= tile.depth) return;
    left(k).fetch(a, in.a_columns, {tile.a.x, tile.a.y + k}, tile.rows, tile.depth - k);
    right(k).fetch(b, in.b_columns, {tile.b.x + column, tile.b.y + k}, in.columns() - column,
                   tile.depth - k);
  };
  WarpMatrix<kSquare> sums[kSquare / 16];
  fetch(0);
  for (int k = 0; k < tile.depth; k += kDepth) {
    await_copies();
    fetch(k + kDepth);
    if (own_row >= tile.rows) continue;
#pragma unroll
    for (int step = 0; step < kDepth; step += 16) {
      Fragments rows[kSquare / 16];
#pragma unroll
      for (int m = 0; m < kSquare / 16; ++m)
        rows[m] = left(k).template fragments<true>(own_row + 16 * m, step);
#pragma unroll
      for (int n = 0; n < kSquare / 8; n += 2) {
        const Fragments columns = right(k).template fragments<false>(own_column + 8 * n, step);
#pragma unroll
        for (int m = 0; m < kSquare / 16; ++m)
          multiply_add_as<Layout::kInputs>(sums[m], n, rows[m], columns);
      }
    }
  }
  const float scale = result.scale();
#pragma unroll
  for (int m = 0; m < kSquare / 16; ++m) {
    WarpMatrix<kSquare>& band = sums[m];
    band.for_each([&](float sum, int n, int e) {
      if (e % 2 == 0)
        result.write(tile, own_row + 16 * m + band.row(e), column + own_column + band.column(n, e),
                     Floats<2>{{scale * sum, scale * band.at[n][e | 1]}});
    });
  }
}

template <class Out, class Layout>
void launch_mma(const Layout& in, const op::GroupedMatmul& op, const LaunchContext& context) {
  const auto kernel = mma_grouped_kernel<Layout, Out>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 2 * kStageBytes);
  const auto blocks = static_cast<unsigned>(in.most_tiles(op.a, kGroupedRows) *
                                            blocks_for(in.columns(), kGroupedColumns));
  const MatmulResult<Bf16, Out> result(op, in.columns(), context);
  kernel<<<blocks, kThreads, 2 * kStageBytes, context.stream>>>(in, context.at<Bf16>(op.a),
                                                                context.at<Bf16>(op.b), result);
}

template <class In, class Out, class Layout>
void launch_plain(const Layout& in, const op::GroupedMatmul& op, const LaunchContext& context) {
  const dim3 grid(static_cast<unsigned>(in.most_tiles(op.a, kPlainSide)),
                  blocks_for(in.columns(), kPlainSide));
  const MatmulResult<In, Out> result(op, in.columns(), context);
  plain_grouped_kernel<<<grid, dim3(kPlainSide, kPlainSide), 0, context.stream>>>(
      in, context.at<In>(op.a), context.at<In>(op.b), result);
}

}  // namespace

void launch(const op::GroupedMatmul& op, const LaunchContext& context) {
  if (suits_tensor_cores(op)) {
    with_tensor_core_pass(op, context,
                          [&](auto in, auto out) { launch_mma<decltype(out)>(in, op, context); });
  } else if (op.a.type == DType::bf16) {
    with_pass<Bf16>(op, context,
                    [&](auto in, auto out) { launch_plain<Bf16, decltype(out)>(in, op, context); });
  } else {
    with_pass<float>(op, context,
                     [&](auto in, auto /*out*/) { launch_plain<float, float>(in, op, context); });
  }
}

}  // namespace parorch::cuda
