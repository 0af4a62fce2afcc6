// Around attention: laying out latent attention's qkv, attention sinks, and merging the results
// over several ranks' keys.
#include "worker/cuda/kernels/device.cuh"

namespace parorch::cuda {
namespace {

template <class T>
struct LatentRow {
  const float* angles;
  T *queries, *key_values, *latent, *qkv;
};

/// One block a token. In qkv a rotated part has its halves apart, whatever it had before.
template <class T, int N>
__global__ void latent_qkv_kernel(LatentRow<T> row, const op::LatentQkv op) {
  const op::AttentionShape& shape = op.shape;
  const int plain = shape.head_dim - op.rope_dim;
  const int values = shape.value_size();
  const int pairs = op.rope_dim / 2;
  const int64_t r = blockIdx.x;
  row.angles += r % shape.seq * op.rope_dim;
  row.queries += r * shape.query_columns();
  row.key_values += r * shape.heads * (plain + values);
  row.qkv += r * shape.qkv_columns();
  T* shared_key = row.latent + (r + 1) * (op.latent.count / shape.rows()) - op.rope_dim;
  T* keys = row.qkv + shape.query_columns();

  const auto copy = [&](T* source, int source_stride, T* packed, int packed_stride, int count) {
    for (int i = threadIdx.x * N; i < shape.heads * count; i += blockDim.x * N) {
      T* own = source + i / count * source_stride + i % count;
      T* laid = packed + i / count * packed_stride + i % count;
      store_raw(op.backward ? own : laid, load_raw<N>(op.backward ? laid : own));
    }
  };
  copy(row.queries, shape.head_dim, row.qkv, shape.head_dim, plain);
  copy(row.key_values, plain + values, keys, shape.head_dim, plain);
  copy(row.key_values + plain, plain + values, row.qkv + shape.first_value(), values, values);

  // Pair i of `source`, and of so many heads from `packed` on.
  const auto rotate = [&](T* source, T* packed, int i, int heads) {
    T& low = source[op.interleaved ? 2 * i : i];
    T& high = source[op.interleaved ? 2 * i + 1 : i + pairs];
    float a = op.backward ? 0 : static_cast<float>(low);
    float b = op.backward ? 0 : static_cast<float>(high);
#pragma unroll 8
    for (int h = 0; op.backward && h < heads; ++h) {
      a += static_cast<float>(packed[h * shape.head_dim + i]);
      b += static_cast<float>(packed[h * shape.head_dim + i + pairs]);
    }
    const float cosine = row.angles[2 * i];
    const float sine = op.backward ? -row.angles[2 * i + 1] : row.angles[2 * i + 1];
    (op.backward ? low : packed[i]) = static_cast<T>(a * cosine - b * sine);
    (op.backward ? high : packed[i + pairs]) = static_cast<T>(b * cosine + a * sine);
  };
  for (int i = threadIdx.x; i < shape.heads * pairs; i += blockDim.x) {
    const int at = i / pairs * shape.head_dim + plain;
    rotate(row.queries + at, row.qkv + at, i % pairs, 1);
    if (!op.backward || i < pairs) rotate(shared_key, keys + at, i % pairs, shape.heads);
  }
}

/// So many neighbouring threads share one head of one token.
constexpr int kHeadLanes = 8;

template <class T, int N>
__global__ void sinks_kernel(const T* sinks, T* out, float* log_sums, op::AttentionShape shape) {
  const int64_t i = first_element<1>() / kHeadLanes;
  const bool inside = i < shape.rows() * shape.heads;
  const float log_sum = inside ? log_sums[shape.log_sum_of(i)] : 0;
  __syncwarp();
  if (!inside) return;
  const float with_sink = op::log_add(log_sum, static_cast<float>(sinks[i % shape.heads]));
  if (threadIdx.x % kHeadLanes == 0) log_sums[shape.log_sum_of(i)] = with_sink;
  out += i * shape.value_size();
  for (int c = threadIdx.x % kHeadLanes * N; c < shape.value_size(); c += kHeadLanes * N) {
    Floats<N> values = load<N>(out + c);
    values *= expf(log_sum - with_sink);
    store(out + c, values);
  }
}

template <class T, int N>
__global__ void sinks_backward_kernel(const T* sinks, const T* out, const T* grad_out,
                                      const float* log_sums, float* terms,
                                      op::AttentionShape shape) {
  const int64_t i = first_element<1>() / kHeadLanes;
  const bool inside = i < shape.rows() * shape.heads;
  float sum = 0;
  for (int c = threadIdx.x % kHeadLanes * N; inside && c < shape.value_size(); c += kHeadLanes * N)
    sum += dot(load<N>(out + i * shape.value_size() + c),
               load<N>(grad_out + i * shape.value_size() + c));
  sum = warp_reduce<kHeadLanes>(sum);
  if (inside && threadIdx.x % kHeadLanes == 0)
    terms[i] =
        -expf(static_cast<float>(sinks[i % shape.heads]) - log_sums[shape.log_sum_of(i)]) * sum;
}

template <class T, int N>
__global__ void merge_kernel(const T* part, const float* part_log_sums, float* out, float* log_sums,
                             const op::AttentionMerge op) {
  const int64_t i = first_element<1>() / kHeadLanes;
  const bool inside = i < op.part_log_sums.count;
  const float log_sum = inside ? log_sums[op.log_sum_of(i)] : 0;
  __syncwarp();
  if (!inside) return;
  const float added = part_log_sums[op.shape.log_sum_of(i)];
  const float both = op::log_add(log_sum, added);
  if (threadIdx.x % kHeadLanes == 0) log_sums[op.log_sum_of(i)] = both;
  const int dim = op.shape.value_size();
  for (int c = threadIdx.x % kHeadLanes * N; c < dim; c += kHeadLanes * N) {
    Floats<N> kept = load<N>(out + i * dim + c);
    Floats<N> more = load<N>(part + i * dim + c);
    kept *= expf(log_sum - both);
    more *= expf(added - both);
    kept += more;
    store(out + i * dim + c, kept);
  }
}

}  // namespace

void launch(const op::AttentionMerge& op, const LaunchContext& context) {
  const bool wide = op.shape.value_size() % kWide == 0 && aligned(op.part, op.out);
  with_type_and_width(op.part.type, wide, [&]<class T>(T, auto n) {
    merge_kernel<T, n()>
        <<<blocks_for(op.part_log_sums.count, kThreads / kHeadLanes), kThreads, 0,
           context.stream>>>(context.at<T>(op.part), context.at<float>(op.part_log_sums),
                             context.at<float>(op.out), context.at<float>(op.log_sums), op);
  });
}

void launch(const op::LatentQkv& op, const LaunchContext& context) {
  const bool wide = (op.shape.head_dim | op.shape.value_dim | op.rope_dim) % kWide == 0 &&
                    aligned(op.queries, op.key_values, op.qkv);
  with_type_and_width(op.qkv.type, wide, [&]<class T>(T, auto n) {
    const LatentRow<T> first{context.at<float>(op.angles), context.at<T>(op.queries),
                             context.at<T>(op.key_values), context.at<T>(op.latent),
                             context.at<T>(op.qkv)};
    latent_qkv_kernel<T, n()>
        <<<blocks_for(op.shape.rows(), 1), kThreads, 0, context.stream>>>(first, op);
  });
}

void launch(const op::AttentionSinks& op, const LaunchContext& context) {
  const bool wide = op.shape.value_size() % kWide == 0 && aligned(op.out);
  with_type_and_width(op.out.type, wide, [&]<class T>(T, auto n) {
    sinks_kernel<T, n()>
        <<<blocks_for(op.log_sums.count, kThreads / kHeadLanes), kThreads, 0, context.stream>>>(
            context.at<T>(op.sinks), context.at<T>(op.out), context.at<float>(op.log_sums),
            op.shape);
  });
}

void launch(const op::AttentionSinksBackward& op, const LaunchContext& context) {
  const bool wide = op.shape.value_size() % kWide == 0 && aligned(op.out, op.grad_out);
  with_type_and_width(op.out.type, wide, [&]<class T>(T, auto n) {
    sinks_backward_kernel<T, n()>
        <<<blocks_for(op.terms.count, kThreads / kHeadLanes), kThreads, 0, context.stream>>>(
            context.at<T>(op.sinks), context.at<T>(op.out), context.at<T>(op.grad_out),
            context.at<float>(op.log_sums), context.at<float>(op.terms), op.shape);
  });
}

}  // namespace parorch::cuda
