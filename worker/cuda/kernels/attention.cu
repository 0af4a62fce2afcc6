// Causal attention in plain fp32 arithmetic, for the fp32 mode and for odd head sizes.
// It works tile by tile in shared memory and never stores the scores. It uses no atomics.
#include <cfloat>

#include "worker/cuda/kernels/activation.cuh"
#include "worker/cuda/kernels/attention_mask.cuh"

namespace parorch::cuda {
namespace {

/// A block is kSide × kSide threads. Thread (x, y) has the rows y, y + kSide… of a tile; of a tile
/// of scores it has the columns x, x + kSide…, and of a tile of vectors four columns in each 64.
constexpr int kSide = 16;

/// `Dim` is head_dim, padded with zeros.
template <int Dim>
struct Tiles {
  static constexpr int kRows = Dim > 128 ? 16 : 32;  // Four tiles fit an A40's shared memory.
  static constexpr int kEach = kRows / kSide;
  static constexpr int kPacks = Dim / (4 * kSide);

  using Vectors = float[kRows][Dim + 4];
  using Weights = float[kRows][kRows + 1];
  using Scores = float[kEach][kEach];
  using Sums = Floats<4>[kEach][kPacks];

  struct Shared {
    Vectors q, k, v, grad;
    Weights weights;
  };

  __device__ static Shared& shared() {
    extern __shared__ float4 tile_memory[];
    return *reinterpret_cast<Shared*>(tile_memory);
  }

  __device__ static int row(int i) { return threadIdx.y + i * kSide; }
  __device__ static int column(int j) { return threadIdx.x + j * kSide; }

  /// s = a · bᵀ
  __device__ static void dots(const Vectors& a, const Vectors& b, Scores& s) {
#pragma unroll
    for (int i = 0; i < kEach * kEach; ++i) s[i / kEach][i % kEach] = 0;
#pragma unroll 4
    for (int d = 0; d < Dim; d += 4) {
#pragma unroll
      for (int i = 0; i < kEach * kEach; ++i) {
        const Floats<4> x = load<4>(&a[row(i / kEach)][d]);
        const Floats<4> y = load<4>(&b[column(i % kEach)][d]);
#pragma unroll
        for (int e = 0; e < 4; ++e) s[i / kEach][i % kEach] += x[e] * y[e];
      }
    }
  }

  /// sums += s · vectors. It ends with a barrier, after which any tile may be overwritten.
  __device__ static void mix(const Scores& s, const Vectors& vectors, Sums& sums) {
    Weights& weights = shared().weights;
#pragma unroll
    for (int i = 0; i < kEach * kEach; ++i) {
      weights[row(i / kEach)][column(i % kEach)] = s[i / kEach][i % kEach];
    }
    __syncthreads();
#pragma unroll 4
    for (int k = 0; k < kRows; ++k) {
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
        const Floats<4> v = load<4>(&vectors[k][4 * column(p)]);
#pragma unroll
        for (int i = 0; i < kEach * 4; ++i)
          sums[i / 4][p][i % 4] += weights[row(i / 4)][k] * v[i % 4];
      }
    }
    __syncthreads();
  }
};

/// One head of one sample: a vector for each position.
template <class T>
struct Head {
  T* first;
  int64_t stride;
  int seq, dim;

  template <int Dim>
  __device__ void read(int position, typename Tiles<Dim>::Vectors& tile) const {
    for (int i = threadIdx.y * kSide + threadIdx.x; i < Tiles<Dim>::kRows * Dim;
         i += kSide * kSide) {
      const int r = i / Dim;
      const int d = i % Dim;
      const bool inside = position + r < seq && d < dim;
      tile[r][d] = inside ? static_cast<float>(first[(position + r) * stride + d]) : 0;
    }
  }

  template <int Dim>
  __device__ void write(int position, const typename Tiles<Dim>::Sums& sums) const {
    using Tile = Tiles<Dim>;
#pragma unroll
    for (int i = 0; i < Tile::kEach; ++i) {
#pragma unroll
      for (int c = 0; c < 4 * Tile::kPacks; ++c) {
        const int r = position + Tile::row(i);
        const int d = 4 * Tile::column(c / 4) + c % 4;
        if (r < seq && d < dim) first[r * stride + d] = static_cast<T>(sums[i][c / 4][c % 4]);
      }
    }
  }
};

/// The block's sample is blockIdx.z.
template <class T>
struct Operands : AttentionMask {
  T *qkv, *out, *grad_out, *grad_qkv;
  float *log_sums, *deltas;
  T *keys, *grad_keys;  ///< With the values.

  __device__ Head<T> head(T* base, int64_t columns, int index, int dim) const {
    return {base + int64_t{blockIdx.z} * shape.seq * columns + index * dim, columns, shape.seq,
            dim};
  }
  __device__ Head<T> query(T* base, int h) const {
    return head(base, shape.qkv_columns(), h, shape.head_dim);
  }
  __device__ Head<T> key(T* base, int kv) const {
    return head(base, shape.key_stride(), kv, shape.head_dim);
  }
  __device__ Head<T> value(T* base, int kv) const {
    return head(base + shape.key_columns(), shape.key_stride(), kv, shape.value_size());
  }
  __device__ Head<T> result(T* base, int h) const {
    return head(base, shape.out_columns(), h, shape.value_size());
  }
  __device__ int group() const { return shape.heads / shape.kv_heads; }
  /// From q · k to what the softmax takes.
  __device__ Curve score(float dot) const {
    const Curve capped = soft_capped<float>(dot * shape.score_scale(), shape.soft_cap);
    return {capped.value, capped.slope * shape.score_scale()};
  }
  /// Into log_sums and deltas; a position past the end gives the last one.
  __device__ int64_t per_query(int h, int position) const {
    return (int64_t{blockIdx.z} * shape.heads + h) * shape.seq + min(position, shape.seq - 1);
  }
};

/// A block has a tile of one head's queries.
template <class T, int Dim>
__global__ void attention_kernel(const Operands<T> in) {
  using Tile = Tiles<Dim>;
  auto& tiles = Tile::shared();
  const int h = blockIdx.y;
  const int queries = blockIdx.x * Tile::kRows;
  in.query(in.qkv, h).template read<Dim>(queries, tiles.q);
  typename Tile::Sums out = {};
  float largest[Tile::kEach];
  float total[Tile::kEach] = {};
  for (float& value : largest) value = -FLT_MAX;
  for (int keys = in.first_tile(blockIdx.z, queries, Tile::kRows); keys < in.shape.end_key(queries);
       keys += Tile::kRows) {
    in.key(in.keys, h / in.group()).template read<Dim>(keys, tiles.k);
    in.value(in.keys, h / in.group()).template read<Dim>(keys, tiles.v);
    __syncthreads();
    typename Tile::Scores s;
    Tile::dots(tiles.q, tiles.k, s);
#pragma unroll
    for (int i = 0; i < Tile::kEach; ++i) {
      float peak = largest[i];
#pragma unroll
      for (int j = 0; j < Tile::kEach; ++j) {
        const bool visible = in.sees(blockIdx.z, queries + Tile::row(i), keys + Tile::column(j));
        s[i][j] = visible ? in.score(s[i][j]).value : -INFINITY;
        peak = fmaxf(peak, s[i][j]);
      }
      peak = warp_reduce<kSide>(peak, Larger{});
      const float fade = expf(largest[i] - peak);
      largest[i] = peak;
      float sum = 0;
#pragma unroll
      for (int j = 0; j < Tile::kEach; ++j) sum += s[i][j] = expf(s[i][j] - peak);
      total[i] = total[i] * fade + warp_reduce<kSide>(sum);
#pragma unroll
      for (int c = 0; c < 4 * Tile::kPacks; ++c) out[i][c / 4][c % 4] *= fade;
    }
    Tile::mix(s, tiles.v, out);
  }
#pragma unroll
  for (int i = 0; i < Tile::kEach; ++i) {
#pragma unroll
    for (int c = 0; c < 4 * Tile::kPacks; ++c) out[i][c / 4][c % 4] *= reciprocal_or_zero(total[i]);
    if (threadIdx.x == 0 && queries + Tile::row(i) < in.shape.seq) {
      in.log_sums[in.per_query(h, queries + Tile::row(i))] = largest[i] + logf(total[i]);
    }
  }
  in.result(in.out, h).template write<Dim>(queries, out);
}

/// A block has a tile of one head's queries. It also leaves each query's delta = out · grad_out.
template <class T, int Dim>
__global__ void query_gradient_kernel(const Operands<T> in) {
  using Tile = Tiles<Dim>;
  auto& tiles = Tile::shared();
  const int h = blockIdx.y;
  const int queries = blockIdx.x * Tile::kRows;
  in.query(in.qkv, h).template read<Dim>(queries, tiles.q);
  in.result(in.grad_out, h).template read<Dim>(queries, tiles.grad);
  in.result(in.out, h).template read<Dim>(queries, tiles.v);
  __syncthreads();
  float delta[Tile::kEach];
  float log_sum[Tile::kEach];
#pragma unroll
  for (int i = 0; i < Tile::kEach; ++i) {
    const int r = Tile::row(i);
    float sum = 0;
    for (int d = threadIdx.x; d < Dim; d += kSide) sum += tiles.v[r][d] * tiles.grad[r][d];
    delta[i] = warp_reduce<kSide>(sum);
    log_sum[i] = in.log_sums[in.per_query(h, queries + r)];
    if (threadIdx.x == 0 && queries + r < in.shape.seq)
      in.deltas[in.per_query(h, queries + r)] = delta[i];
  }
  __syncthreads();
  typename Tile::Sums grad_q = {};
  for (int keys = in.first_tile(blockIdx.z, queries, Tile::kRows); keys < in.shape.end_key(queries);
       keys += Tile::kRows) {
    in.key(in.keys, h / in.group()).template read<Dim>(keys, tiles.k);
    in.value(in.keys, h / in.group()).template read<Dim>(keys, tiles.v);
    __syncthreads();
    typename Tile::Scores s;
    typename Tile::Scores grad_p;
    Tile::dots(tiles.q, tiles.k, s);
    Tile::dots(tiles.grad, tiles.v, grad_p);
#pragma unroll
    for (int n = 0; n < Tile::kEach * Tile::kEach; ++n) {
      const int i = n / Tile::kEach;
      const int j = n % Tile::kEach;
      const bool visible = in.sees(blockIdx.z, queries + Tile::row(i), keys + Tile::column(j));
      const Curve score = in.score(s[i][j]);
      const float p = visible ? expf(score.value - log_sum[i]) : 0;
      s[i][j] = p * (grad_p[i][j] - delta[i]) * score.slope;
    }
    Tile::mix(s, tiles.k, grad_q);
  }
  in.query(in.grad_qkv, h).template write<Dim>(queries, grad_q);
}

/// A block has a tile of one key-value head's keys, so here the scores are transposed.
template <class T, int Dim>
__global__ void key_gradient_kernel(const Operands<T> in) {
  using Tile = Tiles<Dim>;
  auto& tiles = Tile::shared();
  const int kv = blockIdx.y;
  const int keys = blockIdx.x * Tile::kRows;
  in.key(in.keys, kv).template read<Dim>(keys, tiles.k);
  in.value(in.keys, kv).template read<Dim>(keys, tiles.v);
  typename Tile::Sums grad_k = {};
  typename Tile::Sums grad_v = {};
  const int end = in.end_query(blockIdx.z, keys + Tile::kRows - 1);
  for (int h = kv * in.group(); h < (kv + 1) * in.group(); ++h) {
    for (int queries = in.shape.first_query(keys); queries < end; queries += Tile::kRows) {
      in.query(in.qkv, h).template read<Dim>(queries, tiles.q);
      in.result(in.grad_out, h).template read<Dim>(queries, tiles.grad);
      __syncthreads();
      typename Tile::Scores p;
      typename Tile::Scores grad_s;
      Tile::dots(tiles.k, tiles.q, p);
      Tile::dots(tiles.v, tiles.grad, grad_s);
#pragma unroll
      for (int n = 0; n < Tile::kEach * Tile::kEach; ++n) {
        const int i = n / Tile::kEach;
        const int j = n % Tile::kEach;
        const int query = queries + Tile::column(j);
        const bool visible =
            in.sees(blockIdx.z, query, keys + Tile::row(i)) && query < in.shape.seq;
        const Curve score = in.score(p[i][j]);
        p[i][j] = visible ? expf(score.value - in.log_sums[in.per_query(h, query)]) : 0;
        grad_s[i][j] = p[i][j] * (grad_s[i][j] - in.deltas[in.per_query(h, query)]) * score.slope;
      }
      Tile::mix(p, tiles.grad, grad_v);
      Tile::mix(grad_s, tiles.q, grad_k);
    }
  }
  in.key(in.grad_keys, kv).template write<Dim>(keys, grad_k);
  in.value(in.grad_keys, kv).template write<Dim>(keys, grad_v);
}

template <int Dim, class T>
void launch_tiles(void (*kernel)(Operands<T>), const Operands<T>& in, int heads,
                  const LaunchContext& context) {
  constexpr int kBytes = sizeof(typename Tiles<Dim>::Shared);
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  const dim3 grid(blocks_for(in.shape.seq, Tiles<Dim>::kRows), heads, in.shape.batch);
  kernel<<<grid, dim3(kSide, kSide), kBytes, context.stream>>>(in);
}

/// Calls `call(T{}, dim)` with the padded head size as a constant.
template <class Call>
void with_type_and_dim(DType type, const op::AttentionShape& shape, Call call) {
  with_type(type,
            [&](auto element) { with_padded_head(shape, [&](auto dim) { call(element, dim); }); });
}

}  // namespace

void launch(const op::Attention& op, const LaunchContext& context) {
  with_type_and_dim(op.qkv.type, op.shape, [&]<class T>(T, auto dim) {
    const Operands<T> in{{op, context},
                         context.at<T>(op.qkv),
                         context.at<T>(op.out),
                         nullptr,
                         nullptr,
                         context.at<float>(op.log_sums),
                         nullptr,
                         context.at<T>(op.keys()),
                         nullptr};
    launch_tiles<dim()>(attention_kernel<T, dim()>, in, op.shape.heads, context);
  });
}

void launch(const op::AttentionBackward& op, const LaunchContext& context) {
  with_type_and_dim(op.qkv.type, op.shape, [&]<class T>(T, auto dim) {
    const Operands<T> in{{op, context},
                         context.at<T>(op.qkv),
                         context.at<T>(op.out),
                         context.at<T>(op.grad_out),
                         context.at<T>(op.grad_qkv),
                         context.at<float>(op.log_sums),
                         context.at<float>(op.scratch),
                         context.at<T>(op.keys()),
                         context.at<T>(op.grad_keys())};
    launch_tiles<dim()>(query_gradient_kernel<T, dim()>, in, op.shape.heads, context);
    launch_tiles<dim()>(key_gradient_kernel<T, dim()>, in, op.shape.kv_heads, context);
  });
}

}  // namespace parorch::cuda
