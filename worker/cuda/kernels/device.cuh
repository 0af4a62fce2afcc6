// What the kernels share: wide loads and stores, sums over a block, and the choice of a template.
#pragma once

#include <cuda_bf16.h>

#include <type_traits>

#include "worker/cuda/kernels/launch.hpp"

namespace parorch::cuda {

using Bf16 = __nv_bfloat16;
using std::int64_t;

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;
inline constexpr int kThreads = 256;
/// Elements that a thread moves at once where sizes and addresses allow; else it moves one.
inline constexpr int kWide = 8;

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T values[N];
  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }
};

template <int N>
using Floats = Pack<float, N>;

/// The built-in type of a pack's alignment. Copying a pack as such keeps the access whole, where
/// the compiler would otherwise move a bf16 at a time.
template <class P>
using WordOf = std::conditional_t<
    alignof(P) == 16, uint4,
    std::conditional_t<alignof(P) == 8, uint2,
                       std::conditional_t<alignof(P) == 4, unsigned, unsigned short>>>;

template <class P>
__device__ void copy_words(void* target, const void* source) {
#pragma unroll
  for (unsigned i = 0; i < sizeof(P) / alignof(P); ++i) {
    static_cast<WordOf<P>*>(target)[i] = static_cast<const WordOf<P>*>(source)[i];
  }
}

template <int N, class T>
__device__ Pack<T, N> load_raw(const T* source) {
  WordOf<Pack<T, N>> words[sizeof(Pack<T, N>) / alignof(Pack<T, N>)];
  copy_words<Pack<T, N>>(words, source);
  Pack<T, N> pack;
  memcpy(static_cast<void*>(&pack), words, sizeof pack);
  return pack;
}

template <int N, class T>
__device__ void store_raw(T* target, const Pack<T, N>& pack) {
  WordOf<Pack<T, N>> words[sizeof(Pack<T, N>) / alignof(Pack<T, N>)];
  memcpy(words, &pack, sizeof pack);
  copy_words<Pack<T, N>>(target, words);
}

template <class To, class From, int N>
__device__ Pack<To, N> convert(const Pack<From, N>& pack) {
  Pack<To, N> converted;
#pragma unroll
  for (int i = 0; i < N; ++i) converted[i] = static_cast<To>(pack[i]);
  return converted;
}

template <int N, class T>
__device__ Floats<N> load(const T* source) {
  return convert<float>(load_raw<N>(source));
}

template <int N, class T>
__device__ void store(T* target, const Floats<N>& values) {
  store_raw(target, convert<T>(values));
}

template <int N>
__device__ void operator+=(Floats<N>& sum, const Floats<N>& more) {
#pragma unroll
  for (int i = 0; i < N; ++i) sum[i] += more[i];
}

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

}  // namespace parorch::cuda
