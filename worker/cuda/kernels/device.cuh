// What the kernels share: sums over a block, and the choice of a template.
#pragma once

#include <type_traits>

#include "worker/cuda/kernels/launch.hpp"
#include "worker/cuda/kernels/pack.cuh"

namespace parorch::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;
inline constexpr int kThreads = 256;
/// Elements that a thread moves at once where sizes and addresses allow; else it moves one.
inline constexpr int kWide = 8;

/// The first of the N elements that this thread has in a one-dimensional grid.
template <int N>
__device__ int64_t first_element() {
  return (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * N;
}

struct Plus {
  __device__ float operator()(float a, float b) const { return a + b; }
};
struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Over each aligned run of `Lanes` lanes; all of them get the result.
template <int Lanes = kWarp, class Combine = Plus>
__device__ float warp_reduce(float value, Combine combine = {}) {
#pragma unroll
  for (int step = Lanes / 2; step > 0; step /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

/// The calling warp's number in a one-dimensional grid.
__device__ inline int64_t warp_index() { return first_element<1>() / kWarp; }

/// Over a one-dimensional block of whole warps; all threads get the result.
template <class Combine = Plus>
__device__ float block_reduce(float value, Combine combine = {}, float identity = 0) {
  __shared__ float of_warp[kWarp];
  const unsigned lane = threadIdx.x % kWarp;
  value = warp_reduce(value, combine);
  __syncthreads();  // An earlier call's readers are done.
  if (lane == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  return warp_reduce(lane < blockDim.x / kWarp ? of_warp[lane] : identity, combine);
}

/// Sums over a block's y axis, whose size is a power of two, for the threads with y = 0. It needs
/// `column_bytes` of dynamic shared memory.
template <int N>
__device__ Floats<N> column_reduce(Floats<N> sum) {
  extern __shared__ float4 column_memory[];
  Floats<N>* own =
      reinterpret_cast<Floats<N>*>(column_memory) + threadIdx.y * blockDim.x + threadIdx.x;
  for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half) *own = sum;
    __syncthreads();
    if (threadIdx.y < half) sum += own[half * blockDim.x];
  }
  return sum;
}

inline std::size_t column_bytes(dim3 block, int n) { return sizeof(float) * block.x * block.y * n; }

inline unsigned blocks_for(int64_t count, int64_t per_block) {
  return static_cast<unsigned>(ceil_div(count, per_block));
}

/// Calls `call(T{})` with the C++ type of `type`.
template <class Call>
void with_type(DType type, Call call) {
  if (type == DType::bf16) {
    call(Bf16{});
  } else {
    call(float{});
  }
}

/// Calls `call(T{}, n)`, where n is the constant `Wide` if `wide`, else 1.
template <int Wide = kWide, class Call>
void with_type_and_width(DType type, bool wide, Call call) {
  with_type(type, [&](auto element) {
    if (wide) {
      call(element, std::integral_constant<int, Wide>{});
    } else {
      call(element, std::integral_constant<int, 1>{});
    }
  });
}

/// Calls `call(dim)` with the constant size to which attention's kernels pad a head.
template <class Call>
void with_padded_head(const op::AttentionShape& shape, Call call) {
  const int head_dim = std::max(shape.head_dim, shape.value_dim);
  if (head_dim <= 64) {
    call(std::integral_constant<int, 64>{});
  } else if (head_dim <= 128) {
    call(std::integral_constant<int, 128>{});
  } else {
    call(std::integral_constant<int, 256>{});
  }
}

}  // namespace parorch::cuda
