// Dense matmuls with an activation, its gradient, or the gradient's norm.
#include "worker/cuda/hopper/dense.cuh"
#include "worker/cuda/hopper/matmuls.hpp"

namespace parorch::cuda::hopper {
namespace {

struct GeluEpilogue {
  const Bf16* bias;
  Bf16 *out, *activated;

  __device__ void prefetch(const TileSlice& /*strip*/) const {}

  __device__ void finish(const TileSlice& strip) const {
    const int c = lane() * kWide;
    const Floats<kWide> own_bias = load<kWide>(bias + strip.column + c);
#pragma unroll 1
    for (int first = 0; first < strip.rows; first += kRowsInFlight) {
      Floats<kWide> values[kRowsInFlight];
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) values[r] = load<kWide>(&strip.values[first + r][c]);
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
        values[r] += own_bias;
        store(out + strip.index(first + r, c), values[r]);
#pragma unroll
        for (int j = 0; j < kWide; ++j) values[r][j] = gelu<Bf16>(values[r][j]);
        store(activated + strip.index(first + r, c), values[r]);
      }
    }
  }
};

struct GeluBackwardEpilogue {
  const Bf16* x;
  Bf16* grad;
  float* partial;

  __device__ void prefetch(const TileSlice& strip) const {
    for (int first = 0; first < strip.rows; first += kRowsInFlight) prefetch_rows(strip, first, x);
  }

  __device__ void finish(const TileSlice& strip) const {
    const int c = lane() * kWide;
    Floats<kWide> sum{};
    Pack<Bf16, kWide> inputs[kRowsInFlight];
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) inputs[r] = load_raw<kWide>(x + strip.index(r, c));
#pragma unroll 1
    for (int first = 0; first < strip.rows; first += kRowsInFlight) {
      Floats<kWide> own[kRowsInFlight];
      Floats<kWide> values[kRowsInFlight];
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
        own[r] = widen(inputs[r]);
        values[r] = load<kWide>(&strip.values[first + r][c]);
        const int next = min(first + kRowsInFlight + r, strip.rows - 1);
        inputs[r] = load_raw<kWide>(x + strip.index(next, c));
      }
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
#pragma unroll
        for (int j = 0; j < kWide; ++j) values[r][j] *= gelu_slope<Bf16>(own[r][j]);
        store(grad + strip.index(first + r, c), values[r]);
        sum += values[r];
      }
    }
    write_sum(strip, sum, [&](int64_t i, const Floats<kWide>& value) {
      store(partial + i * strip.n + strip.column + c, value);
    });
  }
};

bool is_bare(const op::Matmul& matmul) { return !matmul.bias && !matmul.addend && !matmul.gelu; }

}  // namespace

bool supports(const op::Matmul& with_gelu) {
  return with_gelu.gelu && with_gelu.bias && !with_gelu.addend && fits(with_gelu, false, true);
}

void launch(const op::Matmul& with_gelu, const LaunchContext& context) {
  const GeluEpilogue epilogue{context.at<Bf16>(with_gelu.bias), context.at<Bf16>(with_gelu.out),
                              context.at<Bf16>(with_gelu.gelu)};
  launch_matmul<false, true>(with_gelu, epilogue, context);
}

bool supports(const op::Matmul& matmul, const op::GeluBackward& then) {
  return then.grad == matmul.out && then.columns == matmul.n && is_bare(matmul) &&
         aligned(then.x, then.partial) && then.partial.count * kRowsToASum == matmul.out.count &&
         fits(matmul, false, false);
}

void launch(const op::Matmul& matmul, const op::GeluBackward& then, const LaunchContext& context) {
  const GeluBackwardEpilogue epilogue{context.at<Bf16>(then.x), context.at<Bf16>(then.grad),
                                      context.at<float>(then.partial)};
  launch_matmul<false, false>(matmul, epilogue, context);
}

bool supports(const op::Matmul& matmul, const op::Activate& then) {
  return is_swiglu(then) && then.x == matmul.out && aligned(then.out) && is_bare(matmul) &&
         fits(matmul, false, true);
}

void launch(const op::Matmul& matmul, const op::Activate& then, const LaunchContext& context) {
  launch_matmul<false, true>(
      matmul, SwigluEpilogue{context.at<Bf16>(matmul.out), context.at<Bf16>(then.out)}, context);
}

bool supports(const op::Matmul& matmul, const op::ActivateBackward& then) {
  return is_swiglu(then) && then.grad_out == matmul.out && is_bare(matmul) &&
         fits(matmul, false, false);
}

void launch(const op::Matmul& matmul, const op::ActivateBackward& then,
            const LaunchContext& context) {
  launch_matmul<false, false>(matmul, SwigluBackwardEpilogue{context.at<Bf16>(then.x)}, context);
}

bool supports(const op::Matmul& matmul, const op::SumSquares& then) {
  return then.grad == matmul.out && then.counted.size() == matmul.out.count && !matmul.gelu &&
         fits(matmul, true, false);
}

void launch(const op::Matmul& matmul, const op::SumSquares& then, const LaunchContext& context) {
  launch_matmul<true, false>(matmul, storing(matmul, context, context.at<float>(then.squares)),
                             context);
}

}  // namespace parorch::cuda::hopper
