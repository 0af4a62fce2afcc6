// AdamW's arithmetic on a run of weights.
#pragma once

#include "worker/cuda/kernels/device.cuh"

namespace parorch::cuda {

/// Where the optimizer's state is. With bf16 weights, an update reads and writes 24 bytes of it.
template <class T>
struct AdamState {
  T* weight;
  std::int16_t* remainder;
  float *mean, *square;
};

template <class T>
AdamState<T> state_of(const op::AdamW& op, const LaunchContext& context) {
  return {context.at<T>(op.weight), context.at<std::int16_t>(op.remainder),
          context.at<float>(op.mean), context.at<float>(op.square)};
}

template <int N, class T>
__device__ void store_master(T* weight, std::int16_t* remainder, int64_t i,
                             const Floats<N>& master) {
  if constexpr (std::is_same_v<T, float>) {
    store(weight + i, master);
  } else if constexpr (N == 1) {
    const SplitFloat parts = split_float(master[0]);
    weight[i] = __ushort_as_bfloat16(parts.bf16);
    remainder[i] = parts.remainder;
  } else {
    Pack<Bf16, N> high;
    Pack<std::int16_t, N> low;
#pragma unroll
    for (int j = 0; j < N; j += 2) {
      // split_float, two at a time. The minimum keeps this device's NaN from rounding to zero.
      const unsigned a = min(__float_as_int(master[j]), 0x7fc00000);
      const unsigned b = min(__float_as_int(master[j + 1]), 0x7fc00000);
      high.pairs[j / 2] = __byte_perm(a + 0x8000U, b + 0x8000U, 0x7632);
      low.pairs[j / 2] = __byte_perm(a, b, 0x5410);
    }
    store_raw(weight + i, high);
    store_raw(remainder + i, low);
  }
}

/// N weights in registers. Loading is apart from updating, so that several runs can be in flight.
template <class T, int N>
struct AdamRun {
  Pack<T, N> weight;
  Pack<std::int16_t, N> remainder;
  Floats<N> mean, square;

  __device__ void fetch(const AdamState<T>& state, int64_t i) {
    weight = load_raw<N>(state.weight + i);
    if constexpr (std::is_same_v<T, Bf16>) remainder = load_raw<N>(state.remainder + i);
    mean = load_raw<N>(state.mean + i);
    square = load_raw<N>(state.square + i);
  }

  __device__ float master(int j) const {
    if constexpr (std::is_same_v<T, float>) {
      return weight[j];
    } else if constexpr (N == 1) {
      return join_float({__bfloat16_as_ushort(weight.values[0]), remainder.values[0]});
    } else {
      const unsigned pair = remainder.pairs[j / 2];
      const int low = j % 2 == 0 ? static_cast<std::int16_t>(pair) : static_cast<int>(pair) >> 16;
      return __uint_as_float(__float_as_uint(weight[j]) + low);
    }
  }

  /// `decay(j)` is lr · weight_decay for element j, or 0.
  template <class Decay>
  __device__ void update(const AdamState<T>& state, int64_t i, const Floats<N>& grad,
                         const op::Schedule& schedule, Decay decay) {
    constexpr auto kNewMean = static_cast<float>(1 - op::AdamW::kBeta1);
    constexpr auto kNewSquare = static_cast<float>(1 - op::AdamW::kBeta2);
    Floats<N> updated;
#pragma unroll
    for (int j = 0; j < N; ++j) {
      mean[j] += kNewMean * (grad[j] - mean[j]);
      square[j] += kNewSquare * (grad[j] * grad[j] - square[j]);
      // The approximate root and reciprocal are good to two units in the last place.
      float root = square[j] * schedule.square_correction;
      asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(root));
      float inverse = root + static_cast<float>(op::AdamW::kEps);
      asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(inverse));
      const float change = schedule.lr * schedule.mean_correction * mean[j] * inverse;
      updated[j] = master(j) - (decay(j) * master(j) + change);
    }
    store_master(state.weight, state.remainder, i, updated);
    store_raw(state.mean + i, mean);
    store_raw(state.square + i, square);
  }
};

}  // namespace parorch::cuda
