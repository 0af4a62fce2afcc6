// Rotary positions, and the norm of queries and keys. Each kernel has one block a token.
#include "worker/cuda/kernels/device.cuh"

namespace parorch::cuda {
namespace {

/// N elements of a head, and the N that they are rotated with.
template <int N>
struct Pairs {
  Floats<N> halves[2];

  template <class T>
  __device__ static Pairs at(const T* first, int apart) {
    return {{load<N>(first), load<N>(first + apart)}};
  }
  template <class T>
  __device__ void store_at(T* first, int apart) const {
    store(first, halves[0]);
    store(first + apart, halves[1]);
  }
  __device__ float& operator[](int i) { return halves[i / N][i % N]; }

  __device__ void turn(const float* angles, float sign) {
    const Floats<2 * N> by = load<2 * N>(angles);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const float sine = sign * by[2 * j + 1];
      const float turned = halves[0][j] * by[2 * j] - halves[1][j] * sine;
      halves[1][j] = halves[1][j] * by[2 * j] + halves[0][j] * sine;
      halves[0][j] = turned;
    }
  }
};

template <class T, int N>
__global__ void rotary_kernel(const float* angles, T* qkv, op::AttentionShape shape, int pairs,
                              float sign) {
  angles += int64_t{blockIdx.x % shape.seq} * 2 * pairs;
  for (int pair = threadIdx.x * N; pair < (shape.heads + shape.kv_heads) * pairs;
       pair += blockDim.x * N) {
    T* first =
        qkv + blockIdx.x * shape.qkv_columns() + pair / pairs * shape.head_dim + pair % pairs;
    auto values = Pairs<N>::at(first, pairs);
    values.turn(angles + 2 * (pair % pairs), sign);
    values.store_at(first, pairs);
  }
}

/// So many neighbouring threads share a head.
constexpr int kHeadLanes = 8;
constexpr int kNormThreads = 128;

template <class T>
struct NormOperands {
  op::AttentionShape shape;
  T *qkv, *input;
  const T *query_weight, *key_weight;
  const float *angles, *sums, *products;
  bool per_head;
  float eps, weight_offset;
  int ranks;
};

/// One query or key of the block's token, as one of its threads sees it. A head that does not exist
/// has no elements, so that its threads still take part in the warp's sums.
template <class T, int N>
struct NormedHead {
  const NormOperands<T>& in;
  int half, side, end;
  T *values, *input;
  const T* weight;
  const float* angles;

  __device__ NormedHead(const NormOperands<T>& operands, int head) : in(operands) {
    const op::AttentionShape& shape = in.shape;
    const int heads = shape.heads + shape.kv_heads;
    half = shape.head_dim / 2;
    side = head < shape.heads ? 0 : 1;
    end = head < heads ? half : 0;
    values = in.qkv + blockIdx.x * shape.qkv_columns() + head * shape.head_dim;
    input = in.input + (int64_t{blockIdx.x} * heads + head) * shape.head_dim;
    weight = (side == 0 ? in.query_weight : in.key_weight) +
             (in.per_head ? 0 : (head - side * shape.heads) * shape.head_dim);
    angles = in.angles + int64_t{blockIdx.x % shape.seq} * shape.head_dim;
  }

  __device__ static int first() { return threadIdx.x % kHeadLanes * N; }
  static constexpr int kStep = kHeadLanes * N;

  __device__ Pairs<N> gains(int i) const {
    auto gain = Pairs<N>::at(weight + i, half);
#pragma unroll
    for (int j = 0; j < 2 * N; ++j) gain[j] += in.weight_offset;
    return gain;
  }
  /// Where `values` is a gradient: that of the norm's output.
  __device__ Pairs<N> unturned(int i) const {
    auto grad = Pairs<N>::at(values + i, half);
    if (in.angles != nullptr) grad.turn(angles + 2 * i, -1);
    return grad;
  }

  /// This thread's share of the sums that QueryKeySums describes.
  __device__ float squares(const T* of) const {
    float sum = 0;
    for (int i = first(); i < end; i += kStep) {
      auto x = Pairs<N>::at(of + i, half);
#pragma unroll
      for (int j = 0; j < 2 * N; ++j) sum += x[j] * x[j];
    }
    return sum;
  }
  __device__ float product() const {
    float sum = 0;
    for (int i = first(); i < end; i += kStep) {
      auto grad = unturned(i), x = Pairs<N>::at(input + i, half), gain = gains(i);
#pragma unroll
      for (int j = 0; j < 2 * N; ++j) sum += grad[j] * x[j] * gain[j];
    }
    return sum;
  }

  /// The mean over what the norm spans: from this thread's `share`, or from sums[rows, 2].
  template <class Share>
  __device__ float mean(const float* sums, Share share) const {
    if (in.per_head) return warp_reduce<kHeadLanes>(share()) / in.shape.head_dim;
    const int64_t columns = side == 0 ? in.shape.query_columns() : in.shape.key_columns();
    return sums[2 * int64_t{blockIdx.x} + side] / (columns * in.ranks);
  }
};

template <int N, class T, class Visit>
__device__ void for_each_head(const NormOperands<T>& in, Visit visit) {
  for (int first = 0; first < in.shape.heads + in.shape.kv_heads;
       first += kNormThreads / kHeadLanes)
    visit(NormedHead<T, N>(in, first + threadIdx.x / kHeadLanes));
}

template <class T, int N>
__global__ void qk_norm_kernel(const NormOperands<T> in) {
  for_each_head<N>(in, [&](const NormedHead<T, N>& head) {
    const float scale =
        rsqrtf(head.mean(in.sums, [&] { return head.squares(head.values); }) + in.eps);
    for (int i = head.first(); i < head.end; i += head.kStep) {
      auto x = Pairs<N>::at(head.values + i, head.half), gain = head.gains(i);
      x.store_at(head.input + i, head.half);
#pragma unroll
      for (int j = 0; j < 2 * N; ++j) x[j] *= scale * gain[j];
      if (in.angles != nullptr) x.turn(head.angles + 2 * i, 1);
      x.store_at(head.values + i, head.half);
    }
  });
}

template <class T, int N>
__global__ void qk_norm_backward_kernel(const NormOperands<T> in) {
  for_each_head<N>(in, [&](const NormedHead<T, N>& head) {
    const float scale =
        rsqrtf(head.mean(in.sums, [&] { return head.squares(head.input); }) + in.eps);
    const float slope = scale * head.mean(in.products, [&] { return head.product(); });
    for (int i = head.first(); i < head.end; i += head.kStep) {
      auto grad = head.unturned(i), x = Pairs<N>::at(head.input + i, head.half),
           gain = head.gains(i);
#pragma unroll
      for (int j = 0; j < 2 * N; ++j) {
        const float normalised = x[j] * scale;
        x[j] = grad[j] * normalised;
        grad[j] = scale * (grad[j] * gain[j] - normalised * slope);
      }
      grad.store_at(head.values + i, head.half);
      x.store_at(head.input + i, head.half);
    }
  });
}

template <class T, int N>
__global__ void qk_sums_kernel(const NormOperands<T> in, float* out) {
  float queries = 0;
  float keys = 0;
  for_each_head<N>(in, [&](const NormedHead<T, N>& head) {
    const float share = in.input != nullptr ? head.product() : head.squares(head.values);
    queries += head.side == 0 ? share : 0;
    keys += head.side == 0 ? 0 : share;
  });
  queries = block_reduce(queries);
  keys = block_reduce(keys);
  if (threadIdx.x == 0) store(out + 2 * int64_t{blockIdx.x}, Floats<2>{{queries, keys}});
}

struct NormTensors {
  Tensor qkv, input, angles, products;
  bool per_head;
};

/// Calls `call(operands, n)`, as with_type_and_width does.
template <class Call>
void with_operands(const op::AttentionShape& shape, const op::QueryKeyScaling& norm,
                   const NormTensors& tensors, const LaunchContext& context, Call call) {
  const bool wide =
      shape.head_dim % (2 * kWide) == 0 &&
      aligned(tensors.qkv, tensors.input, tensors.angles, norm.query_weight, norm.key_weight);
  with_type_and_width(tensors.qkv.type, wide, [&]<class T>(T, auto n) {
    call(NormOperands<T>{shape, context.at<T>(tensors.qkv), context.at<T>(tensors.input),
                         context.at<T>(norm.query_weight), context.at<T>(norm.key_weight),
                         context.at<float>(tensors.angles), context.at<float>(norm.sums),
                         context.at<float>(tensors.products), tensors.per_head, norm.eps,
                         norm.weight_offset, norm.ranks},
         n);
  });
}

}  // namespace

void launch(const op::Rotary& op, const LaunchContext& context) {
  const bool wide = (op.shape.head_dim | op.pairs()) % kWide == 0 && aligned(op.qkv, op.angles);
  with_type_and_width(op.qkv.type, wide, [&]<class T>(T, auto n) {
    rotary_kernel<T, n()><<<blocks_for(op.shape.rows(), 1), kThreads, 0, context.stream>>>(
        context.at<float>(op.angles), context.at<T>(op.qkv), op.shape, op.pairs(),
        op.inverse ? -1.0F : 1.0F);
  });
}

void launch(const op::QueryKeyNorm& op, const LaunchContext& context) {
  with_operands(op.shape, op.norm, {op.qkv, op.input, op.angles, {}, !op.norm.sums}, context,
                [&]<class T>(const NormOperands<T>& in, auto n) {
                  qk_norm_kernel<T, n()>
                      <<<blocks_for(op.shape.rows(), 1), kNormThreads, 0, context.stream>>>(in);
                });
}

void launch(const op::QueryKeyNormBackward& op, const LaunchContext& context) {
  with_operands(op.shape, op.norm, {op.grad_qkv, op.input, op.angles, op.products, !op.norm.sums},
                context, [&]<class T>(const NormOperands<T>& in, auto n) {
                  qk_norm_backward_kernel<T, n()>
                      <<<blocks_for(op.shape.rows(), 1), kNormThreads, 0, context.stream>>>(in);
                });
}

void launch(const op::QueryKeySums& op, const LaunchContext& context) {
  with_operands(op.shape, op.norm, {op.qkv, op.input, {}, {}, false}, context,
                [&]<class T>(const NormOperands<T>& in, auto n) {
                  qk_sums_kernel<T, n()>
                      <<<blocks_for(op.shape.rows(), 1), kNormThreads, 0, context.stream>>>(
                          in, context.at<float>(op.out));
                });
}

}  // namespace parorch::cuda
