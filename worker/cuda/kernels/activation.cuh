// The activation functions. bf16 takes the hardware's tanh, whose error is below its rounding.
#pragma once

#include "worker/cuda/kernels/device.cuh"

namespace parorch::cuda {

template <class T>
__device__ float tanh_for(float x) {
  if constexpr (std::is_same_v<T, Bf16>) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  } else {
    return tanhf(x);
  }
}

inline constexpr float kGeluScale = 0.7978845608F;  // sqrt(2 / pi)
inline constexpr float kGeluCubic = 0.044715F * kGeluScale;

template <class T>
__device__ float gelu_tanh(float x) {
  return tanh_for<T>(x * (kGeluScale + kGeluCubic * (x * x)));
}

template <class T>
__device__ float gelu(float x) {
  return 0.5F * x + 0.5F * x * gelu_tanh<T>(x);
}

template <class T>
__device__ float gelu_slope(float x) {
  const float t = gelu_tanh<T>(x);
  return (0.5F + 0.5F * t) + (1 - t * t) * (x * (0.5F * kGeluScale + 1.5F * kGeluCubic * (x * x)));
}

template <class T>
__device__ float sigmoid(float x) {
  return 0.5F + 0.5F * tanh_for<T>(0.5F * x);
}

}  // namespace parorch::cuda
