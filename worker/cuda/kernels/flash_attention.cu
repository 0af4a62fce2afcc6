// Fused bf16 attention after FlashAttention-2, for what cuDNN does not do: soft caps, and heads of
// 256 on Ampere. A block keeps some rows of one head, 16 to a warp, and the other side's rows
// stream past in two tiles, of which one loads while the other is used. It needs 97 KB of shared
// memory, which an A40 has. The gradient takes one pass for the queries and one for the keys and
// values, so it uses no atomics.
#include <cfloat>

#include "worker/cuda/kernels/activation.cuh"
#include "worker/cuda/kernels/attention_mask.cuh"
#include "worker/cuda/kernels/mma.cuh"

namespace parorch::cuda {
namespace {

/// `Dim` is head_dim, padded with zeros.
template <int Dim>
struct Flash {
  static constexpr int kOwn = Dim > 128 ? 64 : 128;
  static constexpr int kBlockThreads = kOwn / 16 * kWarp;
  /// The rows that stream past at a time, in the forward and in the backward pass.
  static constexpr int kForward = 64;
  static constexpr int kBackward = Dim > 128 ? 32 : 64;

  using Own = SharedTile<kOwn, Dim>;
  using Forward = SharedTile<kForward, Dim>;
  using Backward = SharedTile<kBackward, Dim>;
  static constexpr int kForwardBytes = Own::kBytes + 2 * Forward::kBytes;
  static constexpr int kTileBytes = 2 * Own::kBytes + 2 * Backward::kBytes;
  static constexpr int kBackwardBytes = kTileBytes + 2 * kBackward * sizeof(float);
};

/// One head of one sample: a vector for each position.
struct Vectors {
  Bf16* first;
  int64_t stride;
  int seq, dim;

  template <int Rows, int Dim>
  __device__ void fetch(SharedTile<Rows, Dim> tile, int position) const {
    tile.template fetch<Flash<Dim>::kBlockThreads>(first + position * stride, stride,
                                                   seq - position, dim);
  }

  /// Each of a lane's two rows has a factor.
  template <int Dim>
  __device__ void write(int position, WarpMatrix<Dim>& rows, float upper, float lower) const {
    rows.for_each([&](float& value, int /*n*/, int e) { value *= e < 2 ? upper : lower; });
    rows.for_each([&](float /*value*/, int n, int e) {
      const int row = position + rows.row(e);
      if (e % 2 == 0 && row < seq && rows.column(n, e) < dim)
        *reinterpret_cast<unsigned*>(first + row * stride + rows.column(n, e)) = rows.pair(n, e);
    });
  }
};

struct FlashOperands : AttentionMask {
  Bf16 *qkv, *out, *grad_out, *grad_qkv;
  float *log_sums, *deltas;
  Bf16 *keys, *grad_keys;  ///< With the values.

  __device__ Vectors query(Bf16* base, int sample, int head) const {
    return vectors(base, shape.qkv_columns(), sample, head, shape.head_dim);
  }
  __device__ Vectors key(Bf16* base, int sample, int kv) const {
    return vectors(base, shape.key_stride(), sample, kv, shape.head_dim);
  }
  __device__ Vectors value(Bf16* base, int sample, int kv) const {
    return vectors(base + shape.key_columns(), shape.key_stride(), sample, kv, shape.value_size());
  }
  __device__ Vectors result(Bf16* base, int sample, int head) const {
    return vectors(base, shape.out_columns(), sample, head, shape.value_size());
  }
  __device__ Vectors vectors(Bf16* base, int64_t columns, int sample, int head, int dim) const {
    return {base + int64_t{sample} * shape.seq * columns + head * dim, columns, shape.seq, dim};
  }
  __device__ int group() const { return shape.heads / shape.kv_heads; }

  /// From q · k to the softmax's exponent to base 2. The slope leaves out the scores' scale.
  template <bool Capped>
  __device__ Curve score(float dot) const {
    if constexpr (!Capped) return {dot * (shape.scale * kLog2E), 1};
    const float t = tanh_for<Bf16>(dot * __fdividef(shape.scale, shape.soft_cap));
    return {t * (shape.soft_cap * kLog2E), 1 - t * t};
  }
};

/// A block of the two kernels that keep queries. The longest blocks start first.
template <int Dim>
struct QueryBlock {
  int sample, head, first, own, end;
  Vectors keys, values;

  __device__ explicit QueryBlock(const FlashOperands& in)
      : sample(blockIdx.x / in.shape.heads),
        head(blockIdx.x % in.shape.heads),
        first((gridDim.y - 1 - blockIdx.y) * Flash<Dim>::kOwn),
        own(first + threadIdx.x / kWarp * 16),
        end(in.shape.end_key(first + Flash<Dim>::kOwn - 1)),
        keys(in.key(in.keys, sample, head / in.group())),
        values(in.value(in.keys, sample, head / in.group())) {}

  /// Sets a warp's scores, of the keys from `key` on, to `hidden` where a query does not see its
  /// key.
  template <int Keys>
  __device__ void hide(const FlashOperands& in, WarpMatrix<Keys>& scores, int key,
                       float hidden) const {
    if (in.sees_all(sample, own, 16, key, Keys)) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int query = own + scores.row(2 * r);
      const int from = in.first_key(sample, query) - key, to = in.shape.end_key(query) - key;
      scores.for_each([&](float& x, int n, int e) {
        if (e / 2 == r && (scores.column(n, e) < from || scores.column(n, e) >= to)) x = hidden;
      });
    }
  }

  /// Into log_sums and deltas.
  __device__ int64_t per_query(int query) const { return int64_t{blockIdx.x} * keys.seq + query; }
};

template <int Dim, bool Capped>
__global__ void __launch_bounds__(Flash<Dim>::kBlockThreads)
    flash_forward_kernel(const FlashOperands in) {
  using F = Flash<Dim>;
  const QueryBlock<Dim> block(in);
  const typename F::Own q{shared_address(0)};
  const typename F::Forward k{q.start + q.kBytes};
  const typename F::Forward v{k.start + k.kBytes};
  const int start = in.first_tile(block.sample, block.first, F::kForward);
  in.query(in.qkv, block.sample, block.head).fetch(q, block.first);
  block.keys.fetch(k, start);
  WarpMatrix<Dim> out;
  float largest[2] = {-FLT_MAX, -FLT_MAX};
  float total[2] = {};
  for (int key = start; key < block.end; key += F::kForward) {
    await_copies();
    block.values.fetch(v, key);
    auto s = times_transposed(q, k);
    await_copies();
    if (key + F::kForward < block.end) block.keys.fetch(k, key + F::kForward);

    s.for_each([&](float& x, int /*n*/, int /*e*/) { x = in.score<Capped>(x).value; });
    block.hide(in, s, key, -INFINITY);
    float fade[2] = {largest[0], largest[1]};
    s.for_each([&](float x, int /*n*/, int e) { largest[e / 2] = fmaxf(largest[e / 2], x); });
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      largest[r] = warp_reduce<4>(largest[r], Larger{});
      fade[r] = fast_exp2(fade[r] - largest[r]);
      total[r] *= fade[r];
    }
    s.for_each(
        [&](float& x, int /*n*/, int e) { total[e / 2] += x = fast_exp2(x - largest[e / 2]); });
    out.for_each([&](float& x, int /*n*/, int e) { x *= fade[e / 2]; });
    add_product(out, s, v);
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    total[r] = warp_reduce<4>(total[r]);
    const int query = block.own + out.row(2 * r);
    if (threadIdx.x % 4 == 0 && query < in.shape.seq)
      in.log_sums[block.per_query(query)] = largest[r] / kLog2E + logf(total[r]);
  }
  in.result(in.out, block.sample, block.head)
      .write(block.own, out, reciprocal_or_zero(total[0]), reciprocal_or_zero(total[1]));
}

/// out · grad_out of one query, which four lanes share.
__device__ float delta_of(const Vectors& out, const Vectors& grad_out, int query) {
  float sum = 0;
  for (int i = threadIdx.x % 4 * kWide; query < out.seq && i < out.dim; i += 4 * kWide)
    sum += dot(load<kWide>(out.first + query * out.stride + i),
               load<kWide>(grad_out.first + query * out.stride + i));
  return warp_reduce<4>(sum);
}

/// It also leaves the deltas for the next kernel.
template <int Dim, bool Capped>
__global__ void __launch_bounds__(Flash<Dim>::kBlockThreads)
    flash_query_gradient_kernel(const FlashOperands in) {
  using F = Flash<Dim>;
  const QueryBlock<Dim> block(in);
  const typename F::Own q{shared_address(0)};
  const typename F::Own grad_out{q.start + q.kBytes};
  const typename F::Backward k{grad_out.start + q.kBytes};
  const typename F::Backward v{k.start + k.kBytes};
  const int start = in.first_tile(block.sample, block.first, F::kBackward);
  const Vectors grads = in.result(in.grad_out, block.sample, block.head);
  in.query(in.qkv, block.sample, block.head).fetch(q, block.first);
  grads.fetch(grad_out, block.first);
  block.values.fetch(v, start);
  WarpMatrix<Dim> grad_q;
  float delta[2];
  float log_sum[2] = {};
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int query = block.own + grad_q.row(2 * r);
    delta[r] = delta_of(in.result(in.out, block.sample, block.head), grads, query);
    if (query >= in.shape.seq) continue;
    log_sum[r] = kLog2E * in.log_sums[block.per_query(query)];
    if (threadIdx.x % 4 == 0) in.deltas[block.per_query(query)] = delta[r];
  }
  for (int key = start; key < block.end; key += F::kBackward) {
    await_copies();
    block.keys.fetch(k, key);
    const auto grad_p = times_transposed(grad_out, v);
    await_copies();
    if (key + F::kBackward < block.end) block.values.fetch(v, key + F::kBackward);
    auto s = times_transposed(q, k);
    s.for_each([&](float& x, int n, int e) {
      const Curve score = in.score<Capped>(x);
      x = fast_exp2(score.value - log_sum[e / 2]) * (grad_p.at[n][e] - delta[e / 2]) * score.slope;
    });
    block.hide(in, s, key, 0);
    add_product(grad_q, s, k);
  }
  in.query(in.grad_qkv, block.sample, block.head)
      .write(block.own, grad_q, in.shape.scale, in.shape.scale);
}

/// A block keeps keys and values, so here the scores are transposed. Queries past the end are zeros
/// with a zero gradient, and so add nothing.
template <int Dim, bool Capped, bool OfKeys, bool OfValues>
__global__ void __launch_bounds__(Flash<Dim>::kBlockThreads)
    flash_key_gradient_kernel(const FlashOperands in) {
  using F = Flash<Dim>;
  const op::AttentionShape& shape = in.shape;
  const int sample = blockIdx.x / shape.kv_heads;
  const int kv = blockIdx.x % shape.kv_heads;
  const int first = blockIdx.y * F::kOwn;
  const int own = first + threadIdx.x / kWarp * 16;
  const typename F::Own k{shared_address(0)};
  const typename F::Own v{k.start + k.kBytes};
  const typename F::Backward q{v.start + k.kBytes};
  const typename F::Backward grad_out{q.start + q.kBytes};
  const auto* log_sums = reinterpret_cast<const float*>(tile_memory() + F::kTileBytes);
  const float* deltas = log_sums + F::kBackward;

  // The turns go through the tiles of queries that see these keys, for one head after another.
  const int start = shape.first_query(first);
  const int tiles =
      max(1, (in.end_query(sample, first + F::kOwn - 1) - start + F::kBackward - 1) / F::kBackward);
  const auto head_of = [&](int turn) { return kv * in.group() + turn / tiles; };
  const auto query_of = [&](int turn) { return start + turn % tiles * F::kBackward; };
  const auto fetch_queries = [&](int turn) {
    in.query(in.qkv, sample, head_of(turn)).fetch(q, query_of(turn));
    if (threadIdx.x >= 2 * F::kBackward) return;
    const int query = query_of(turn) + threadIdx.x % F::kBackward;
    const float* row = (threadIdx.x < F::kBackward ? in.log_sums : in.deltas) +
                       (int64_t{sample} * shape.heads + head_of(turn)) * shape.seq;
    copy_async<4>(shared_address(F::kTileBytes + 4 * threadIdx.x), row + min(query, shape.seq - 1),
                  query < shape.seq);
  };
  in.key(in.keys, sample, kv).fetch(k, first);
  if (OfKeys) in.value(in.keys, sample, kv).fetch(v, first);
  fetch_queries(0);
  WarpMatrix<Dim> grad_k;
  WarpMatrix<Dim> grad_v;
  for (int turn = 0; turn < tiles * in.group(); ++turn) {
    const int query = query_of(turn);
    await_copies();
    in.result(in.grad_out, sample, head_of(turn)).fetch(grad_out, query);
    auto p = times_transposed(k, q);
    WarpMatrix<F::kBackward> grad_s;
    if (OfKeys) {
      await_copies();
      grad_s = times_transposed(v, grad_out);
    }
    const bool masks = !in.sees_all(sample, query, F::kBackward, own, 16);
    p.for_each([&](float& x, int n, int e) {
      const Curve score = in.score<Capped>(x);
      x = fast_exp2(score.value - kLog2E * log_sums[p.column(n, e)]);
      if (masks && !in.sees(sample, query + p.column(n, e), own + p.row(e))) x = 0;
      grad_s.at[n][e] = x * (grad_s.at[n][e] - deltas[p.column(n, e)]) * score.slope;
    });
    if (OfKeys) add_product(grad_k, grad_s, q);
    await_copies();
    if (turn + 1 < tiles * in.group()) fetch_queries(turn + 1);
    if (OfValues) add_product(grad_v, p, grad_out);
  }
  if (OfKeys) in.key(in.grad_keys, sample, kv).write(own, grad_k, shape.scale, shape.scale);
  if (OfValues) in.value(in.grad_keys, sample, kv).write(own, grad_v, 1, 1);
}

template <int Dim>
void launch_blocks(void (*kernel)(FlashOperands), int bytes, FlashOperands in, int heads,
                   cudaStream_t stream) {
  in.shape.scale = in.shape.score_scale();
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  const dim3 grid(in.shape.batch * heads, blocks_for(in.shape.seq, Flash<Dim>::kOwn));
  kernel<<<grid, Flash<Dim>::kBlockThreads, bytes, stream>>>(in);
}

/// Calls `call(dim, capped)` with the padded head size and the presence of a soft cap as constants.
template <class Call>
void with_dim_and_cap(const op::AttentionShape& shape, Call call) {
  with_padded_head(shape, [&](auto dim) {
    if (shape.soft_cap != 0) {
      call(dim, std::true_type{});
    } else {
      call(dim, std::false_type{});
    }
  });
}

}  // namespace

void launch_flash(const op::Attention& op, const LaunchContext& context) {
  FlashOperands in{{op, context}, context.at<Bf16>(op.qkv), context.at<Bf16>(op.out)};
  in.log_sums = context.at<float>(op.log_sums);
  in.keys = context.at<Bf16>(op.keys());
  with_dim_and_cap(op.shape, [&](auto dim, auto capped) {
    launch_blocks<dim()>(flash_forward_kernel<dim(), capped()>, Flash<dim()>::kForwardBytes, in,
                         op.shape.heads, context.stream);
  });
}

void launch_flash(const op::AttentionBackward& op, const LaunchContext& context) {
  const FlashOperands in{{op, context},
                         context.at<Bf16>(op.qkv),
                         context.at<Bf16>(op.out),
                         context.at<Bf16>(op.grad_out),
                         context.at<Bf16>(op.grad_qkv),
                         context.at<float>(op.log_sums),
                         context.at<float>(op.scratch),
                         context.at<Bf16>(op.keys()),
                         context.at<Bf16>(op.grad_keys())};
  with_dim_and_cap(op.shape, [&]<class Dim, class Capped>(Dim, Capped) {
    constexpr int kDim = Dim::value;
    const auto run = [&](void (*kernel)(FlashOperands), int heads) {
      launch_blocks<kDim>(kernel, Flash<kDim>::kBackwardBytes, in, heads, context.stream);
    };
    run(flash_query_gradient_kernel<kDim, Capped::value>, op.shape.heads);
    // The registers do not hold both gradients of the widest heads.
    if constexpr (kDim > 128) {
      run(flash_key_gradient_kernel<kDim, Capped::value, true, false>, op.shape.kv_heads);
      run(flash_key_gradient_kernel<kDim, Capped::value, false, true>, op.shape.kv_heads);
    } else {
      run(flash_key_gradient_kernel<kDim, Capped::value, true, true>, op.shape.kv_heads);
    }
  });
}

}  // namespace parorch::cuda
