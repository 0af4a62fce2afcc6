// bf16 matrix multiplication on the tensor cores of Ampere and later, from tiles in shared memory.
#pragma once

#include "worker/cuda/kernels/device.cuh"

namespace parorch::cuda {

/// A warp's fp32 matrix of 16 rows. Element [n][e] of a lane is at `row(e)` and `column(n, e)`.
template <int Columns>
struct WarpMatrix {
  static constexpr int kBands = Columns / 8;
  float at[kBands][4] = {};

  __device__ static int row(int e) { return threadIdx.x % kWarp / 4 + e / 2 * 8; }
  __device__ static int column(int n, int e) { return 8 * n + threadIdx.x % 4 * 2 + e % 2; }

  /// Calls `visit(element, n, e)`.
  template <class Visit>
  __device__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < 4 * kBands; ++i) visit(at[i / 4][i % 4], i / 4, i % 4);
  }
  /// Elements e and e + 1, rounded.
  __device__ unsigned pair(int n, int e) const {
    return narrow<Bf16>(Floats<2>{{at[n][e], at[n][e + 1]}}).pairs[0];
  }
};

/// The block's dynamic shared memory, and a place in it.
__device__ inline char* tile_memory() {
  extern __shared__ float4 mma_tiles[];
  return reinterpret_cast<char*>(mma_tiles);
}

__device__ inline unsigned shared_address(int bytes) {
  return static_cast<unsigned>(__cvta_generic_to_shared(tile_memory())) + bytes;
}

/// Starts a copy of 4 or 16 bytes to shared memory; where not `present`, of zeros.
template <int Bytes>
__device__ void copy_async(unsigned to, const void* from, bool present) {
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(present ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
                 "r"(present ? 4 : 0)
                 : "memory");
  }
}

/// After it, every copy that the block has started has landed, and every earlier read is done.
__device__ inline void await_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

/// Rows of bf16 in shared memory. A row's runs of 8 are permuted, so that the same run of eight
/// neighbouring rows lies in different banks.
template <int Rows, int Columns>
struct SharedTile {
  static_assert(Columns % 64 == 0);
  static constexpr int kBytes = 2 * Rows * Columns;
  unsigned start;

  __device__ unsigned address(int row, int run) const {
    return start + 2 * Columns * row + 16 * (run ^ (row % 8));
  }

  /// Starts the block's copy of so many rows and columns, and fills the rest with zeros.
  template <int Threads>
  __device__ void fetch(const Bf16* first, int64_t stride, int rows, int columns) const {
    constexpr int kRuns = Columns / 8;
    const int run = threadIdx.x % kRuns;
#pragma unroll
    for (int pass = 0; pass < Rows * kRuns / Threads; ++pass) {
      const int row = pass * (Threads / kRuns) + threadIdx.x / kRuns;
      const bool present = row < rows && 8 * run < columns;
      copy_async<16>(address(row, run), present ? first + row * stride + 8 * run : first, present);
    }
  }
};

struct Fragments {
  unsigned at[4];
};

/// Four 8 × 8 matrices, whose rows' addresses the lanes give in order.
template <bool Transposed>
__device__ Fragments load_fragments(unsigned address) {
  Fragments f;
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3])
                 : "r"(address));
  }
  return f;
}

/// Adds a[16, 16] · b[16, 16] to the bands n and n + 1.
template <int Columns>
__device__ void multiply_add(WarpMatrix<Columns>& sum, int n, const Fragments& a,
                             const Fragments& b) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    float* c = sum.at[n + i];
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b.at[2 * i]),
          "r"(b.at[2 * i + 1]));
  }
}

/// The warp's 16 rows of a, times bᵀ.
template <int RowsA, int RowsB, int Depth>
__device__ WarpMatrix<RowsB> times_transposed(SharedTile<RowsA, Depth> a,
                                              SharedTile<RowsB, Depth> b) {
  const int lane = threadIdx.x % kWarp;
  WarpMatrix<RowsB> sum;
#pragma unroll
  for (int run = 0; run < Depth / 8; run += 2) {
    const Fragments left =
        load_fragments<false>(a.address(threadIdx.x / kWarp * 16 + lane % 16, run + lane / 16));
#pragma unroll
    for (int n = 0; n < RowsB / 8; n += 2) {
      multiply_add(
          sum, n, left,
          load_fragments<false>(b.address(8 * n + lane / 16 * 8 + lane % 8, run + lane / 8 % 2)));
    }
  }
  return sum;
}

/// sum += a · b, with `a` rounded to bf16.
template <int Depth, int Columns>
__device__ void add_product(WarpMatrix<Columns>& sum, const WarpMatrix<Depth>& a,
                            SharedTile<Depth, Columns> b) {
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int k = 0; k < Depth / 8; k += 2) {
    const Fragments left{{a.pair(k, 0), a.pair(k, 2), a.pair(k + 1, 0), a.pair(k + 1, 2)}};
#pragma unroll
    for (int n = 0; n < Columns / 8; n += 2)
      multiply_add(sum, n, left, load_fragments<true>(b.address(8 * k + lane % 16, n + lane / 16)));
  }
}

}  // namespace parorch::cuda
