// Runs of elements that a thread loads and stores as one.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>
#include <type_traits>

namespace parorch::cuda {

using Bf16 = __nv_bfloat16;
using std::int64_t;

/// N elements as they are in memory. Reading one gives a float.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T values[N];

  __device__ float operator[](int i) const { return static_cast<float>(values[i]); }
  __device__ float& operator[](int i) requires std::is_same_v<T, float> { return values[i]; }
};

/// 16-bit elements stay two to a register; as an array they would take one each.
template <class T, int N>
requires(sizeof(T) == 2 && N % 2 == 0) struct alignas(2 * N < 16 ? 2 * N : 16) Pack<T, N> {
  unsigned pairs[N / 2];

  __device__ float operator[](int i) const requires std::is_same_v<T, Bf16> {
    return __uint_as_float(i % 2 == 0 ? pairs[i / 2] << 16U : pairs[i / 2] & 0xffff0000U);
  }
};

template <int N>
using Floats = Pack<float, N>;

template <int N, class T>
__device__ Pack<T, N> load_raw(const T* source) {
  return *reinterpret_cast<const Pack<T, N>*>(source);
}

template <int N, class T>
__device__ void store_raw(T* target, const Pack<T, N>& pack) {
  *reinterpret_cast<Pack<T, N>*>(target) = pack;
}

template <class T, int N>
__device__ Floats<N> widen(const Pack<T, N>& pack) {
  Floats<N> wide;
#pragma unroll
  for (int i = 0; i < N; ++i) wide[i] = pack[i];
  return wide;
}

template <class T, int N>
__device__ Pack<T, N> narrow(const Floats<N>& wide) {
  Pack<T, N> pack;
  if constexpr (requires { pack.pairs; }) {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      asm("cvt.rn.bf16x2.f32 %0, %2, %1;"
          : "=r"(pack.pairs[i / 2])
          : "f"(wide[i]), "f"(wide[i + 1]));
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) pack.values[i] = static_cast<T>(wide[i]);
  }
  return pack;
}

template <int N, class T>
__device__ Floats<N> load(const T* source) {
  return widen(load_raw<N>(source));
}

template <int N, class T>
__device__ void store(T* target, const Floats<N>& values) {
  store_raw(target, narrow<T>(values));
}

template <int N>
__device__ void operator+=(Floats<N>& sum, const Floats<N>& more) {
#pragma unroll
  for (int i = 0; i < N; ++i) sum[i] += more[i];
}

template <int N>
__device__ void operator*=(Floats<N>& values, float factor) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] *= factor;
}

template <int N>
__device__ float dot(const Floats<N>& a, const Floats<N>& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) sum += a[i] * b[i];
  return sum;
}

}  // namespace parorch::cuda
