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

inline constexpr float kLog2E = 1.44269504F;

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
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

template <class T, Activation Function>
__device__ Curve curve_at(float x) {
  if constexpr (Function == Activation::gelu_tanh) {
    return {gelu<T>(x), gelu_slope<T>(x)};
  } else if constexpr (Function == Activation::gelu) {
    constexpr float kRootHalf = 0.70710678F;
    const float gate = 0.5F + 0.5F * erff(kRootHalf * x);
    return {x * gate, gate + x * (0.5F * kGeluScale) * __expf(-0.5F * x * x)};
  } else if constexpr (Function == Activation::silu) {
    const float gate = sigmoid<T>(x);
    return {x * gate, gate + x * gate * (1 - gate)};
  } else if constexpr (Function == Activation::clamped_swiglu) {
    const float g = x > kClampLimit ? kClampLimit : x;
    const float gate = sigmoid<T>(kClampedSlope * g);
    return {g * gate, x > kClampLimit ? 0 : gate * (1 + kClampedSlope * g * (1 - gate))};
  } else {
    return {x < 0 ? 0 : x, x > 0 ? 1.F : 0.F};
  }
}

/// cap · tanh(x / cap), or x where the cap is 0.
template <class T>
__device__ Curve soft_capped(float x, float cap) {
  if (cap == 0) return {x, 1};
  const float t = tanh_for<T>(x * __frcp_rn(cap));
  return {cap * t, 1 - t * t};
}

}  // namespace parorch::cuda
