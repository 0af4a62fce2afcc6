// Sums of tensors, activations and the rotary embedding: one pass over memory each.
#include "worker/cuda/kernels/activation.cuh"

namespace parorch::cuda {
namespace {

template <class T, int N>
__global__ void add_kernel(const T* a, const T* b, const T* bias, T* out, int64_t count,
                           int64_t columns) {
  const int64_t i = first_element<N>();
  if (i >= count) return;
  Floats<N> sum = load<N>(a + i);
  sum += load<N>(b + i);
  if (bias != nullptr) sum += load<N>(bias + i % columns);
  store(out + i, sum);
}

template <class T, int N>
__global__ void epilogue_kernel(T* x, const T* bias, T* out, int64_t count, int64_t columns) {
  const int64_t i = first_element<N>();
  if (i >= count) return;
  Floats<N> values = load<N>(x + i);
  if (bias != nullptr) {
    values += load<N>(bias + i % columns);
    store(x + i, values);
  }
  if (out == nullptr) return;
#pragma unroll
  for (int j = 0; j < N; ++j) values[j] = gelu<T>(values[j]);
  store(out + i, values);
}

/// Block (x, y) has a strip of columns and every gridDim.y-th band of rows.
template <class T, int N>
__global__ void gelu_backward_kernel(const T* __restrict__ x, T* __restrict__ grad, float* partial,
                                     int64_t rows, int64_t columns) {
  constexpr int kInFlight = 4;
  const int64_t column = first_element<N>();
  const int64_t stride = int64_t{gridDim.y} * blockDim.y;
  Floats<N> sum{};
  for (int64_t row = blockIdx.y * blockDim.y + threadIdx.y; column < columns && row < rows;
       row += kInFlight * stride) {
    Pack<T, N> inputs[kInFlight];
    Pack<T, N> grads[kInFlight];
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
      if (row + r * stride >= rows) continue;
      inputs[r] = load_raw<N>(x + (row + r * stride) * columns + column);
      grads[r] = load_raw<N>(grad + (row + r * stride) * columns + column);
    }
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
      if (row + r * stride >= rows) continue;
      Floats<N> values = widen(grads[r]);
#pragma unroll
      for (int j = 0; j < N; ++j) values[j] *= gelu_slope<T>(inputs[r][j]);
      store(grad + (row + r * stride) * columns + column, values);
      sum += values;
    }
  }
  sum = column_reduce(sum);
  if (threadIdx.y == 0 && column < columns) store(partial + blockIdx.y * columns + column, sum);
}

template <class T, int N>
__global__ void swiglu_kernel(const T* x, T* out, int64_t count, int64_t columns) {
  const int64_t i = first_element<N>();
  if (i >= count) return;
  const T* gate = x + i + i / columns * columns;
  Floats<N> values = load<N>(gate);
  const Floats<N> up = load<N>(gate + columns);
#pragma unroll
  for (int j = 0; j < N; ++j) values[j] *= sigmoid<T>(values[j]) * up[j];
  store(out + i, values);
}

template <class T, int N>
__global__ void swiglu_backward_kernel(const T* grad_out, T* x, int64_t count, int64_t columns) {
  const int64_t i = first_element<N>();
  if (i >= count) return;
  T* pair = x + i + i / columns * columns;
  Floats<N> gate = load<N>(pair);
  Floats<N> up = load<N>(pair + columns);
  const Floats<N> grad = load<N>(grad_out + i);
#pragma unroll
  for (int j = 0; j < N; ++j) {
    const float s = sigmoid<T>(gate[j]);
    const float silu = gate[j] * s;
    gate[j] = grad[j] * up[j] * (s + silu * (1 - s));
    up[j] = grad[j] * silu;
  }
  store(pair, gate);
  store(pair + columns, up);
}

/// One block a token.
template <class T, int N>
__global__ void rotary_kernel(const float* angles, T* qkv, op::AttentionShape shape, float sign) {
  const int half = shape.head_dim / 2;
  const float* own_angles = angles + int64_t{blockIdx.x % shape.seq} * shape.head_dim;
  for (int pair = threadIdx.x * N; pair < (shape.heads + shape.kv_heads) * half;
       pair += blockDim.x * N) {
    const int i = pair % half;
    T* first = qkv + blockIdx.x * shape.qkv_columns() + pair / half * shape.head_dim + i;
    Floats<N> a = load<N>(first);
    Floats<N> b = load<N>(first + half);
    const Floats<2 * N> turn = load<2 * N>(own_angles + 2 * i);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const float cosine = turn[2 * j];
      const float sine = sign * turn[2 * j + 1];
      const float turned = a[j] * cosine - b[j] * sine;
      b[j] = b[j] * cosine + a[j] * sine;
      a[j] = turned;
    }
    store(first, a);
    store(first + half, b);
  }
}

}  // namespace

void launch(const op::Add& op, const LaunchContext& context) {
  const int64_t count = op.out.count;
  const int64_t columns = op.bias ? op.bias.count : count;
  const bool wide = columns % kWide == 0 && aligned(op.a, op.b, op.bias, op.out);
  with_type_and_width(op.out.type, wide, [&]<class T>(T, auto n) {
    add_kernel<T, n()><<<blocks_for(count, kThreads * n), kThreads, 0, context.stream>>>(
        context.at<T>(op.a), context.at<T>(op.b), context.at<T>(op.bias), context.at<T>(op.out),
        count, columns);
  });
}

void launch_epilogue(const Tensor& x, const Tensor& bias, const Tensor& gelu,
                     const LaunchContext& context) {
  const int64_t columns = bias ? bias.count : x.count;
  const bool wide = columns % kWide == 0 && aligned(x, bias, gelu);
  with_type_and_width(x.type, wide, [&]<class T>(T, auto n) {
    epilogue_kernel<T, n()><<<blocks_for(x.count, kThreads * n), kThreads, 0, context.stream>>>(
        context.at<T>(x), context.at<T>(bias), context.at<T>(gelu), x.count, columns);
  });
}

void launch(const op::GeluBackward& op, const LaunchContext& context) {
  const bool wide = op.columns % kWide == 0 && aligned(op.x, op.grad, op.partial);
  with_type_and_width(op.x.type, wide, [&]<class T>(T, auto n) {
    const dim3 block(kWarp, kThreads / kWarp);
    const dim3 grid(blocks_for(op.columns, kWarp * n), blocks_for(op.partial.count, op.columns));
    gelu_backward_kernel<T, n()><<<grid, block, column_bytes(block, n), context.stream>>>(
        context.at<T>(op.x), context.at<T>(op.grad), context.at<float>(op.partial),
        op.x.count / op.columns, op.columns);
  });
}

void launch(const op::Swiglu& op, const LaunchContext& context) {
  const bool wide = op.columns % kWide == 0 && aligned(op.x, op.out);
  with_type_and_width(op.x.type, wide, [&]<class T>(T, auto n) {
    swiglu_kernel<T, n()><<<blocks_for(op.out.count, kThreads * n), kThreads, 0, context.stream>>>(
        context.at<T>(op.x), context.at<T>(op.out), op.out.count, op.columns);
  });
}

void launch(const op::SwigluBackward& op, const LaunchContext& context) {
  const int64_t count = op.grad_out.count;
  const bool wide = op.columns % kWide == 0 && aligned(op.x, op.grad_out);
  with_type_and_width(op.x.type, wide, [&]<class T>(T, auto n) {
    swiglu_backward_kernel<T, n()>
        <<<blocks_for(count, kThreads * n), kThreads, 0, context.stream>>>(
            context.at<T>(op.grad_out), context.at<T>(op.x), count, op.columns);
  });
}

void launch(const op::Rotary& op, const LaunchContext& context) {
  const bool wide = op.shape.head_dim % (2 * kWide) == 0 && aligned(op.qkv, op.angles);
  with_type_and_width(op.qkv.type, wide, [&]<class T>(T, auto n) {
    rotary_kernel<T, n()><<<blocks_for(op.shape.rows(), 1), kThreads, 0, context.stream>>>(
        context.at<float>(op.angles), context.at<T>(op.qkv), op.shape, op.inverse ? -1.0F : 1.0F);
  });
}

}  // namespace parorch::cuda
