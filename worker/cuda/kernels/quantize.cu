// Casts to fp8, alone or in one pass with the activation that makes the values.
//
// Finding a tensor's largest magnitude first would take a pass of its own. So the cast guesses its
// scale from the last one's, as Transformer Engine's delayed scaling does, and measures on the way.
// A second kernel repeats the cast only if the guess was bad, so nothing is ever clipped.
#include <cuda_fp8.h>

#include "common/base/fp8.hpp"
#include "worker/cuda/kernels/activation.cuh"

namespace parorch::cuda {
namespace {

/// A thread casts kQuad rows of kWide columns, so that it has whole words either way round.
constexpr int kQuad = 4;
constexpr int kSide = 128;
constexpr int kRunsAcross = kSide / kWide;
constexpr int kQuadsDown = kSide / kQuad;

struct History {
  int amax;  ///< A float's bits, which order as it does.
  float last_amax;
  unsigned blocks_done;
};
static_assert(sizeof(History) == sizeof(float) * op::Quantize::kHistory);

// A source has kParts values at each place, for as many parts of the result's row. Loading is apart
// from computing, so that a thread's rows are all in flight.

template <class T>
struct Stored {
  static constexpr int kParts = 1;
  const T* x;
  int64_t columns;

  __device__ auto fetch(int64_t row, int column) const {
    return load_raw<kWide>(x + row * columns + column);
  }
  __device__ static Floats<kWide> values(const Pack<T, kWide>& loaded, int /*part*/) {
    return widen(loaded);
  }
};

template <Activation Function, bool Backward>
struct Gated {
  static constexpr int kParts = Backward ? 2 : 1;
  const Bf16 *x, *grad;
  int64_t columns;

  struct Loaded {
    Pack<Bf16, kWide> gate, up, grad;
  };

  __device__ Loaded fetch(int64_t row, int column) const {
    const Bf16* gate = x + 2 * row * columns + column;
    Loaded loaded{load_raw<kWide>(gate), load_raw<kWide>(gate + columns)};
    if constexpr (Backward) loaded.grad = load_raw<kWide>(grad + row * columns + column);
    return loaded;
  }
  __device__ static Floats<kWide> values(const Loaded& loaded, int part) {
    Floats<kWide> result;
#pragma unroll
    for (int j = 0; j < kWide; ++j) {
      const Curve gate = curve_at<Bf16, Function>(loaded.gate[j]);
      const Curve up = up_curve<Function>(loaded.up[j]);
      result[j] = !Backward   ? gate.value * up.value
                  : part == 0 ? loaded.grad[j] * up.value * gate.slope
                              : loaded.grad[j] * gate.value * up.slope;
    }
    return result;
  }
};

struct Target {
  std::uint8_t *out, *transposed;
  float* scale;
  History* history;
  const int* rows_in_use;  ///< Optional.
  int64_t rows;
};

template <DType Type>
__device__ unsigned four_bytes(const Floats<kWide>& values, int first, float scale) {
  const auto two = [&](int i) -> unsigned {
    return __nv_cvt_float2_to_fp8x2({scale * values[i], scale * values[i + 1]}, __NV_SATFINITE,
                                    Type == DType::e4m3 ? __NV_E4M3 : __NV_E5M2);
  };
  return two(first) | two(first + 2) << 16U;
}

/// Byte `i` of each.
__device__ unsigned bytes_at(const unsigned (&words)[kQuad], int i) {
  const unsigned pick = 0x40 + 0x11 * i;
  return __byte_perm(__byte_perm(words[0], words[1], pick), __byte_perm(words[2], words[3], pick),
                     0x5410);
}

/// Returns the largest magnitude that this thread has seen.
template <DType Type, class Source>
__device__ float cast_tile(const Source& source, const Target& to, int64_t rows, int64_t top,
                           int left, float scale) {
  __shared__ __align__(8) unsigned turned[Source::kParts][kSide][kQuadsDown];
  // Threads of neighbouring runs then write to different banks.
  const auto slot = [](int column, int quad) { return quad ^ (column / kWide * 2); };
  const int c = threadIdx.x % kRunsAcross * kWide;
  float amax = 0;
#pragma unroll
  for (int pass = 0; pass < kQuadsDown * kRunsAcross / kThreads; ++pass) {
    const int quad = (pass * kThreads + threadIdx.x) / kRunsAcross;
    const int64_t row = top + quad * kQuad;
    if (row >= rows || left + c >= source.columns) continue;
    decltype(source.fetch(0, 0)) loaded[kQuad];
#pragma unroll
    for (int r = 0; r < kQuad; ++r) loaded[r] = source.fetch(row + r, left + c);
#pragma unroll
    for (int part = 0; part < Source::kParts; ++part) {
      unsigned low[kQuad], high[kQuad];
#pragma unroll
      for (int r = 0; r < kQuad; ++r) {
        const Floats<kWide> values = Source::values(loaded[r], part);
#pragma unroll
        for (int j = 0; j < kWide; ++j) amax = fmaxf(amax, fabsf(values[j]));
        low[r] = four_bytes<Type>(values, 0, scale);
        high[r] = four_bytes<Type>(values, 4, scale);
        const int64_t at = ((row + r) * Source::kParts + part) * source.columns + left + c;
        if (to.out != nullptr) *reinterpret_cast<uint2*>(to.out + at) = {low[r], high[r]};
      }
#pragma unroll
      for (int j = 0; j < kWide; ++j)
        turned[part][c + j][slot(c, quad)] = bytes_at(j < 4 ? low : high, j % 4);
    }
  }
  if (to.transposed == nullptr) return amax;
  __syncthreads();
  const int quad = threadIdx.x % (kQuadsDown / 2) * 2;
#pragma unroll
  for (int i = 0; i < Source::kParts * kSide; i += kThreads / (kQuadsDown / 2)) {
    const int part = i / kSide;
    const int column = i % kSide + threadIdx.x / (kQuadsDown / 2);
    if (top + quad * kQuad >= rows || left + column >= source.columns) continue;
    const int64_t at = (part * source.columns + left + column) * to.rows + top + quad * kQuad;
    *reinterpret_cast<uint2*>(to.transposed + at) =
        *reinterpret_cast<const uint2*>(&turned[part][column][slot(column, quad)]);
  }
  __syncthreads();
  return amax;
}

template <DType Type, class Source>
__global__ void __launch_bounds__(kThreads)
    quantize_kernel(const Source source, const Target to, bool checks) {
#if __CUDA_ARCH__ < 890
  __trap();  // The back end has refused fp8, and its emulation would only lengthen the build.
#endif
  constexpr float kMostWasted = 8;
  History& history = *to.history;
  float scale = fp8_scale(Type, history.last_amax);
  const float amax = checks ? __int_as_float(history.amax) : 0;
  const bool casts = !checks || !(amax * scale <= largest_fp8(Type) &&
                                  scale * kMostWasted >= fp8_scale(Type, amax));
  if (checks && casts) scale = fp8_scale(Type, amax);
  const int64_t rows = to.rows_in_use != nullptr ? *to.rows_in_use : to.rows;
  const auto across = static_cast<unsigned>(ceil_div(source.columns, kSide));
  float seen = 0;
  for (unsigned tile = blockIdx.x; casts && int64_t{tile / across} * kSide < rows;
       tile += gridDim.x) {
    seen = fmaxf(seen, cast_tile<Type>(source, to, rows, int64_t{tile / across} * kSide,
                                       tile % across * kSide, scale));
  }
  seen = block_reduce(seen, Larger{});
  if (threadIdx.x != 0) return;
  if (!checks) {
    atomicMax(&history.amax, __float_as_int(seen));
    return;
  }
  __threadfence();
  if (atomicAdd(&history.blocks_done, 1) + 1 == gridDim.x) {
    history = {0, amax, 0};
    *to.scale = 1 / scale;
  }
}

template <DType Type, class Source>
void launch_cast(const Source& source, const op::Quantize& op, const LaunchContext& context) {
  const Target to{context.at<std::uint8_t>(op.out), context.at<std::uint8_t>(op.transposed),
                  context.at<float>(op.scale),      context.at<History>(op.history),
                  context.at<int>(op.rows.end()),   op.x.count / op.columns};
  const unsigned tiles = blocks_for(to.rows, kSide) * blocks_for(source.columns, kSide);
  const unsigned resident = 3 * device_attribute(cudaDevAttrMultiProcessorCount);
  quantize_kernel<Type><<<tiles, kThreads, 0, context.stream>>>(source, to, false);
  quantize_kernel<Type>
      <<<std::min(tiles, resident), kThreads, 0, context.stream>>>(source, to, true);
}

template <bool Backward, class Activate>
bool launch_gated(const Activate& op, const Tensor& grad, const op::Quantize& then,
                  const LaunchContext& context) {
  constexpr DType kType = Backward ? DType::e5m2 : DType::e4m3;
  if (!op.gated || op.x.type != DType::bf16 || then.type() != kType) return false;
  with_activation(op.function, [&]<class Function>(Function) {
    launch_cast<kType>(Gated<Function::value, Backward>{context.at<Bf16>(op.x),
                                                        context.at<Bf16>(grad), op.columns},
                       then, context);
  });
  return true;
}

}  // namespace

void launch(const op::Quantize& op, const LaunchContext& context) {
  with_type(op.x.type, [&]<class T>(T) {
    const Stored<T> source{context.at<T>(op.x), op.columns};
    op.type() == DType::e4m3 ? launch_cast<DType::e4m3>(source, op, context)
                             : launch_cast<DType::e5m2>(source, op, context);
  });
}

bool launch_together(const op::Activate& op, const op::Quantize& then,
                     const LaunchContext& context) {
  return launch_gated<false>(op, {}, then, context);
}

bool launch_together(const op::ActivateBackward& op, const op::Quantize& then,
                     const LaunchContext& context) {
  return launch_gated<true>(op, op.grad_out, then, context);
}

}  // namespace parorch::cuda
