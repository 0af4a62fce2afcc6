// Sums and copies of tensors, and activations: one pass over memory each.
#include "worker/cuda/kernels/activation.cuh"

namespace parorch::cuda {
namespace {

template <class T, int N>
__global__ void add_kernel(const T* a, const T* b, const T* bias, T* out, int64_t count,
                           int64_t columns, float scale) {
  const int64_t i = first_element<N>();
  if (i >= count) return;
  Floats<N> sum = load<N>(a + i);
  if (bias != nullptr) sum += load<N>(bias + i % columns);
  sum *= scale;
  if (b != nullptr) sum += load<N>(b + i);
  store(out + i, sum);
}

template <class In, class Out, int N>
__global__ void copy_matrix_kernel(const In* from, Out* to, op::CopyMatrix op) {
  const int64_t row = first_element<N>() / op.columns;
  const int64_t column = first_element<N>() % op.columns;
  if (row >= op.rows) return;
  Floats<N> values = load<N>(from + row * op.from_stride + column);
  if (op.scale != 1) values *= op.scale;
  to += row * op.to_stride + column;
  if (op.accumulate) values += load<N>(to);
  store(to, values);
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

template <class T, int N, Activation Function>
__global__ void activate_kernel(const T* x, T* out, int64_t count, int64_t columns, bool gated,
                                const int* rows) {
  const int64_t i = first_element<N>();
  if (i >= (rows != nullptr ? *rows * columns : count)) return;
  x += gated ? i + i / columns * columns : i;
  Floats<N> values = load<N>(x);
  const Floats<N> up = gated ? load<N>(x + columns) : values;
#pragma unroll
  for (int j = 0; j < N; ++j)
    values[j] =
        curve_at<T, Function>(values[j]).value * (gated ? up_curve<Function>(up[j]).value : 1);
  store(out + i, values);
}

template <class T, int N, Activation Function>
__global__ void activate_backward_kernel(const T* grad_out, T* x, int64_t count, int64_t columns,
                                         bool gated, const int* rows) {
  const int64_t i = first_element<N>();
  if (i >= (rows != nullptr ? *rows * columns : count)) return;
  x += gated ? i + i / columns * columns : i;
  Floats<N> gate = load<N>(x);
  Floats<N> up = gated ? load<N>(x + columns) : gate;
  const Floats<N> grad = load<N>(grad_out + i);
#pragma unroll
  for (int j = 0; j < N; ++j) {
    const Curve curve = curve_at<T, Function>(gate[j]);
    const Curve factor = gated ? up_curve<Function>(up[j]) : Curve{1, 0};
    gate[j] = grad[j] * factor.value * curve.slope;
    up[j] = grad[j] * curve.value * factor.slope;
  }
  store(x, gate);
  if (gated) store(x + columns, up);
}

}  // namespace

void launch(const op::Add& op, const LaunchContext& context) {
  const int64_t count = op.out.count;
  const int64_t columns = op.bias ? op.bias.count : count;
  const bool wide = columns % kWide == 0 && aligned(op.a, op.b, op.bias, op.out);
  with_type_and_width(op.out.type, wide, [&]<class T>(T, auto n) {
    add_kernel<T, n()><<<blocks_for(count, kThreads * n), kThreads, 0, context.stream>>>(
        context.at<T>(op.a), context.at<T>(op.b), context.at<T>(op.bias), context.at<T>(op.out),
        count, columns, op.scale);
  });
}

void launch(const op::CopyMatrix& op, const LaunchContext& context) {
  const bool wide =
      (op.columns | op.from_stride | op.to_stride) % kWide == 0 && aligned(op.from, op.to);
  with_type(op.to.type, [&]<class Out>(Out) {
    with_type_and_width(op.from.type, wide, [&]<class In>(In, auto n) {
      copy_matrix_kernel<In, Out, n()>
          <<<blocks_for(op.rows * op.columns, kThreads * n), kThreads, 0, context.stream>>>(
              context.at<In>(op.from), context.at<Out>(op.to), op);
    });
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

void launch(const op::Activate& op, const LaunchContext& context) {
  const bool wide = op.columns % kWide == 0 && aligned(op.x, op.out);
  with_activation(op.function, [&]<class Function>(Function) {
    with_type_and_width(op.x.type, wide, [&]<class T>(T, auto n) {
      activate_kernel<T, n(), Function::value>
          <<<blocks_for(op.out.count, kThreads * n), kThreads, 0, context.stream>>>(
              context.at<T>(op.x), context.at<T>(op.out), op.out.count, op.columns, op.gated,
              context.at<int>(op.rows.end()));
    });
  });
}

void launch(const op::ActivateBackward& op, const LaunchContext& context) {
  const int64_t count = op.grad_out.count;
  const bool wide = op.columns % kWide == 0 && aligned(op.x, op.grad_out);
  with_activation(op.function, [&]<class Function>(Function) {
    with_type_and_width(op.x.type, wide, [&]<class T>(T, auto n) {
      activate_backward_kernel<T, n(), Function::value>
          <<<blocks_for(count, kThreads * n), kThreads, 0, context.stream>>>(
              context.at<T>(op.grad_out), context.at<T>(op.x), count, op.columns, op.gated,
              context.at<int>(op.rows.end()));
    });
  });
}

}  // namespace parorch::cuda
