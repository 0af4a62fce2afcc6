// A block keeps 128 keys and values in shared memory, and walks through the tiles of queries that
// see them, as in FlashAttention-3. Each of two warpgroups has 64 of the keys, and for each tile:
//
//   Pᵀ = exp(K Qᵀ - log sums)     dSᵀ = Pᵀ ∘ (V dOᵀ - δ)     dV += Pᵀ dO     dK += dSᵀ Q
//
// dQ = dS K needs both warpgroups' dS, and is taken one tile late. So neither waits for the other,
// and one's softmax runs beside the other's matmuls. All gradients are summed in fp32 in the
// scratch, in squares of 64 × 64 that lie as the registers hold them.
#include "worker/cuda/hopper/attention.hpp"
#include "worker/cuda/hopper/wgmma.cuh"
#include "worker/cuda/kernels/activation.cuh"

namespace parorch::cuda::hopper {
namespace {

constexpr int kKeys = 2 * kBox;
constexpr int kQueryStages = 3;
constexpr int kSquareRuns = kBox * kBox / 4 / kWarpgroup;

/// What the softmax's gradient needs of 64 queries of one head.
struct RowTerms {
  float log2_sums[kBox];
  float deltas[kBox];  ///< dO · O
};

struct Pass {
  CUtensorMap qkv, grad_out;
  op::AttentionShape shape;
  RowTerms* terms;  ///< [batch, heads, seq / 64]
  float4* sums;     ///< [rows / 64, qkv_columns / 64, kSquareRuns, kWarpgroup]
  int heads_a_block;
  int spread;  ///< Blocks of so many sets of heads take turns, the longest first.

  __device__ float4* square(int row, int column) const {
    return sums +
           (int64_t{row / kBox} * (shape.qkv_columns() / kBox) + column / kBox) * kSquareRuns *
               kWarpgroup +
           threadIdx.x % kWarpgroup;
  }
};

/// A tile of queries is always two boxes: 64 queries of 128 elements, or 128 of 64.
template <int Dim>
struct AttentionShared {
  static constexpr int kQueries = 2 * kBox * kBox / Dim;
  Box keys[Dim / kBox][2], values[Dim / kBox][2];
  Box queries[kQueryStages][2], grads[kQueryStages][2];
  Box score_grads[2][kQueries / kBox][2];  ///< dSᵀ, of this tile and the last.
  RowTerms terms[kQueryStages][kQueries / kBox];
  Barrier keys_loaded, loaded[kQueryStages], consumed[kQueryStages], written[2], read[2];
};

/// A block's keys, and the tiles that it walks through.
template <int Dim>
struct Walk {
  static constexpr int kQueries = AttentionShared<Dim>::kQueries;
  int first_row, first_key, first_head, key_column, seq, tiles;

  __device__ explicit Walk(const Pass& pass) {
    const op::AttentionShape& shape = pass.shape;
    const int sets = shape.heads / pass.heads_a_block;
    const int set = blockIdx.z * pass.spread + blockIdx.x;
    first_row = set / sets * shape.seq;
    first_key = blockIdx.y * kKeys;
    first_head = set % sets * pass.heads_a_block;
    key_column = (shape.heads + first_head / (shape.heads / shape.kv_heads)) * Dim;
    seq = shape.seq;
    tiles = (seq - first_key) / kQueries * pass.heads_a_block;
  }

  struct Place {
    int head, query;
  };
  __device__ Place first() const { return {first_head, first_key}; }
  __device__ Place after(Place at) const {
    return at.query + kQueries < seq ? Place{at.head, at.query + kQueries}
                                     : Place{at.head + 1, first_key};
  }
};

template <int Dim>
__device__ void load_queries(const Pass& pass, const Walk<Dim>& walk,
                             AttentionShared<Dim>& shared) {
  shared.keys_loaded.arrive_expecting(sizeof shared.keys + sizeof shared.values);
  for (int i = 0; i < 2 * Dim / kBox; ++i) {
    const int2 at{walk.key_column + i / 2 * kBox, walk.first_row + walk.first_key + i % 2 * kBox};
    copy_box(shared.keys[i / 2][i % 2], pass.qkv, at, shared.keys_loaded);
    copy_box(shared.values[i / 2][i % 2], pass.qkv, {at.x + pass.shape.kv_heads * Dim, at.y},
             shared.keys_loaded);
  }
  Ring<kQueryStages> ring;
  auto at = walk.first();
  for (int tile = 0; tile < walk.tiles; ++tile, at = walk.after(at), ring.advance()) {
    Barrier& loaded = shared.loaded[ring.stage];
    shared.consumed[ring.stage].wait(ring.lap - 1);
    loaded.arrive_expecting(4 * sizeof(Box) + sizeof shared.terms[0]);
    for (int i = 0; i < 2; ++i) {
      const int2 box{at.head * Dim + (Dim > kBox ? i * kBox : 0),
                     walk.first_row + at.query + (Dim > kBox ? 0 : i * kBox)};
      copy_box(shared.queries[ring.stage][i], pass.qkv, box, loaded);
      copy_box(shared.grads[ring.stage][i], pass.grad_out, box, loaded);
    }
    const int64_t first =
        int64_t{walk.first_row} * pass.shape.heads + int64_t{at.head} * walk.seq + at.query;
    copy_bytes(shared.terms[ring.stage], pass.terms + first / kBox, sizeof shared.terms[0], loaded);
  }
}

/// Adds 64 of the columns, from `first` on, to a square.
template <int N>
__device__ void add_square(float4* square, const float (&sums)[N], int first) {
#pragma unroll
  for (int run = 0; run < kSquareRuns; ++run) {
    const float* four = sums + first / 2 + 4 * run;
#if CUDART_VERSION >= 12010
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(square + run * kWarpgroup),
                 "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3])
                 : "memory");
#else
    for (int i = 0; i < 4; ++i) atomicAdd(&square[run * kWarpgroup].x + i, four[i]);
#endif
  }
}

/// Starts the warpgroup's keys or values, times a tile's transpose.
template <int Dim, int N>
__device__ void start_scores(float (&scores)[N], const Box& own, const Box& tile) {
  begin_matmuls();
#pragma unroll
  for (unsigned k = 0; k < Dim; k += 16) {
    const unsigned along = k % kBox * 2, box = k / kBox * sizeof(Box);
    start_matmul<false, false>(scores, operand_at(shared_address(own)) + (2 * box + along) / 16,
                               operand_at(shared_address(tile)) + (box + along) / 16, k > 0);
  }
  commit_matmuls();
}

/// A step of 16 rows down an operand that is Across.
constexpr unsigned kStepAcross = 16 * kBox * sizeof(Bf16) / 16;

template <int N, int Pairs>
__device__ void start_sum(float (&sums)[N], const unsigned (&weights)[Pairs], const Box& tile) {
#pragma unroll
  for (int k = 0; k < Pairs / 4; ++k)
    start_matmul(sums, weights + 4 * k, operand_at(shared_address(tile)) + k * kStepAcross);
}

/// Writes a warpgroup's rows of dSᵀ, in the copy engine's swizzle.
template <int Pairs>
__device__ void store_rows(const Box& first, const unsigned (&pairs)[Pairs]) {
  const unsigned row = threadIdx.x % kWarpgroup / kWarp * 16 + threadIdx.x % 16;
#pragma unroll
  for (unsigned k = 0; k < Pairs / 4; ++k) {
    const unsigned run = k % 4 * 2 + threadIdx.x % kWarp / 16;
    const unsigned address =
        shared_address(first) + k / 4 * 2 * sizeof(Box) + row * 2 * kBox + (run ^ (row % 8)) * 16;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(pairs[4 * k]), "r"(pairs[4 * k + 1]), "r"(pairs[4 * k + 2]),
                 "r"(pairs[4 * k + 3])
                 : "memory");
  }
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ unsigned pair_of(float low, float high) {
  return narrow<Bf16>(Floats<2>{{low, high}}).pairs[0];
}

template <int Dim>
__device__ void differentiate(const Pass& pass, const Walk<Dim>& walk, AttentionShared<Dim>& shared,
                              int half) {
  constexpr int kQueries = Walk<Dim>::kQueries;
  const int thread = threadIdx.x % kWarpgroup;
  const int own_key = walk.first_key + half * kBox + thread / kWarp * 16 + thread % kWarp / 4;
  const int own_query = thread % 4 * 2;
  const float scale = pass.shape.score_scale() * kLog2E;
  // Of dQ, a warpgroup has half of the elements or half of the queries.
  const int element_half = Dim > kBox ? half : 0, query_half = Dim > kBox ? 0 : half;
  Accumulators<Dim> key_grads = {}, value_grads = {};
  const auto start_query_grads = [&](Accumulators<kBox>& query_grads, int tile) {
    shared.written[tile % 2].wait(tile / 2);
    begin_matmuls();
#pragma unroll
    for (unsigned k = 0; k < kKeys / 16; ++k) {
      start_matmul<true, true>(
          query_grads,
          operand_at(shared_address(shared.score_grads[tile % 2][query_half])) + k * kStepAcross,
          operand_at(shared_address(shared.keys[element_half])) + k * kStepAcross, k > 0);
    }
    commit_matmuls();
  };
  const auto add_query_grads = [&](Accumulators<kBox>& query_grads, int tile,
                                   typename Walk<Dim>::Place at) {
    pin(query_grads);
    if (thread % kWarp == 0) shared.read[tile % 2].arrive();
    add_square(pass.square(walk.first_row + at.query + query_half * kBox,
                           at.head * Dim + element_half * kBox),
               query_grads, 0);
  };

  Ring<kQueryStages> ring;
  auto at = walk.first(), last = at;
  const auto take_tile = [&](int tile, auto has_last) {
    Accumulators<kQueries> scores, grads;
    shared.loaded[ring.stage].wait(ring.lap);
    start_scores<Dim>(scores, shared.keys[0][half], shared.queries[ring.stage][0]);
    start_scores<Dim>(grads, shared.values[0][half], shared.grads[ring.stage][0]);
    const RowTerms* terms = shared.terms[ring.stage];
    wait_for_matmuls<1>();
    pin(scores);
    if (at.query < walk.first_key + kKeys) {
#pragma unroll
      for (int i = 0; i < kQueries / 2; ++i) {
        if (at.query + own_query + i / 4 * 8 + i % 2 < own_key + i % 4 / 2 * 8)
          scores[i] = -INFINITY;
      }
    }
#pragma unroll
    for (int j = 0; j < kQueries / 8; ++j) {
      const Floats<2> log2_sums = load<2>(terms[j / 8].log2_sums + j % 8 * 8 + own_query);
#pragma unroll
      for (int i = 4 * j; i < 4 * j + 4; ++i)
        scores[i] = fast_exp2(scale * scores[i] - log2_sums[i % 2]);
    }
    wait_for_matmuls<0>();
    pin(grads);
    unsigned weights[kQueries / 4], score_grads[kQueries / 4];
#pragma unroll
    for (int j = 0; j < kQueries / 8; ++j) {
      const Floats<2> deltas = load<2>(terms[j / 8].deltas + j % 8 * 8 + own_query);
#pragma unroll
      for (int i = 4 * j; i < 4 * j + 4; i += 2) {
        weights[i / 2] = pair_of(scores[i], scores[i + 1]);
        score_grads[i / 2] =
            pair_of(scores[i] * (grads[i] - deltas[0]), scores[i + 1] * (grads[i + 1] - deltas[1]));
      }
    }
    shared.read[tile % 2].wait(tile / 2 - 1);
    store_rows(shared.score_grads[tile % 2][0][half], score_grads);
    __syncwarp();
    if (thread % kWarp == 0) shared.written[tile % 2].arrive();
    pin(weights);
    pin(score_grads);
    Accumulators<kBox> query_grads;
    if constexpr (has_last) start_query_grads(query_grads, tile - 1);
    begin_matmuls();
    start_sum(value_grads, weights, shared.grads[ring.stage][0]);
    start_sum(key_grads, score_grads, shared.queries[ring.stage][0]);
    commit_matmuls();
    if constexpr (has_last) {
      wait_for_matmuls<1>();
      add_query_grads(query_grads, tile - 1, last);
    }
    wait_for_matmuls<0>();
    pin(key_grads);
    pin(value_grads);
    if (thread % kWarp == 0) shared.consumed[ring.stage].arrive();
    ring.advance();
    last = at;
    at = walk.after(at);
  };
  shared.keys_loaded.wait(0);
  pin(key_grads);
  pin(value_grads);
  take_tile(0, std::false_type{});
#pragma unroll 1
  for (int tile = 1; tile < walk.tiles; ++tile) take_tile(tile, std::true_type{});

  const int row = walk.first_row + walk.first_key + half * kBox;
#pragma unroll
  for (int first = 0; first < Dim; first += kBox) {
    add_square(pass.square(row, walk.key_column + first), key_grads, first);
    add_square(pass.square(row, walk.key_column + pass.shape.kv_heads * Dim + first), value_grads,
               first);
  }
  Accumulators<kBox> query_grads;
  start_query_grads(query_grads, walk.tiles - 1);
  wait_for_matmuls<0>();
  add_query_grads(query_grads, walk.tiles - 1, last);
}

template <int Dim>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    attention_backward_kernel(const __grid_constant__ Pass pass) {
  constexpr int kWarps = 2 * kWarpgroup / kWarp;
  auto& shared = block_shared<AttentionShared<Dim>>();
  if (threadIdx.x == 0) {
    shared.keys_loaded.init(1);
    for (Barrier& each : shared.loaded) each.init(1);
    for (Barrier& each : shared.consumed) each.init(kWarps);
    for (Barrier& each : shared.written) each.init(kWarps);
    for (Barrier& each : shared.read) each.init(kWarps);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  const int warpgroup = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) / kWarpgroup, 0);
  if (warpgroup == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (threadIdx.x == 0) load_queries(pass, Walk<Dim>(pass), shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    differentiate(pass, Walk<Dim>(pass), shared, warpgroup - 1);
  }
}

/// Dim / kWide neighbouring threads have one head of one token.
template <int Dim>
__global__ void row_terms_kernel(const Bf16* out, const Bf16* grad_out, const float* log_sums,
                                 RowTerms* terms, const op::AttentionShape shape) {
  const int64_t i = first_element<kWide>();
  const float delta =
      warp_reduce<Dim / kWide>(dot(load<kWide>(out + i), load<kWide>(grad_out + i)));
  if (i % Dim != 0) return;
  const int64_t at = shape.log_sum_of(i / Dim);
  terms[at / kBox].log2_sums[at % kBox] = kLog2E * log_sums[at];
  terms[at / kBox].deltas[at % kBox] = delta;
}

/// A block turns one square of sums into rows of bf16.
__global__ void round_squares_kernel(const float4* sums, Bf16* grad_qkv,
                                     const op::AttentionShape shape) {
  __shared__ __align__(16) Bf16 square[kBox][kBox + 8];
  const int64_t across = shape.qkv_columns() / kBox;
  const int64_t top = blockIdx.x / across * kBox, left = blockIdx.x % across * kBox;
  const float scale = left < shape.first_value() ? shape.score_scale() : 1;
  const int thread = threadIdx.x;
#pragma unroll
  for (int run = 0; run < kSquareRuns; ++run) {
    const float4 four = sums[(int64_t{blockIdx.x} * kSquareRuns + run) * kWarpgroup + thread];
    const int row = thread / kWarp * 16 + thread % kWarp / 4, column = 8 * run + thread % 4 * 2;
    store(&square[row][column], Floats<2>{{scale * four.x, scale * four.y}});
    store(&square[row + 8][column], Floats<2>{{scale * four.z, scale * four.w}});
  }
  __syncthreads();
#pragma unroll
  for (int i = thread * kWide; i < kBox * kBox; i += kWarpgroup * kWide) {
    store_raw(grad_qkv + (top + i / kBox) * shape.qkv_columns() + left + i % kBox,
              load_raw<kWide>(&square[i / kBox][i % kBox]));
  }
}

/// The largest divisor of `count` up to `most`, and at least 1.
int divisor_up_to(int count, int64_t most) {
  int divisor = static_cast<int>(std::clamp<int64_t>(most, 1, count));
  while (count % divisor != 0) --divisor;
  return divisor;
}

template <int Dim>
void launch_pass(const op::AttentionBackward& op, const LaunchContext& context) {
  const op::AttentionShape& shape = op.shape;
  const int64_t count = shape.rows() * shape.qkv_columns();
  Pass pass{map_of(context.at(op.qkv), shape.rows(), shape.qkv_columns()),
            map_of(context.at(op.grad_out), shape.rows(), shape.out_columns()), shape,
            context.at<RowTerms>(op.scratch.slice(count, 0)), context.at<float4>(op.scratch)};
  // The heads in progress should have their queries, dO and dQ in the L2 cache. A block that takes
  // several starts and ends less often, but there must be enough blocks to share out evenly.
  constexpr int64_t kCachedBytes = 32 << 20;
  constexpr int kLeastSpread = 4, kLeastRounds = 6;
  const int64_t cached_heads = kCachedBytes / (int64_t{8} * shape.seq * Dim);
  const int64_t rounds =
      shape.rows() / kKeys * shape.heads / device_attribute(cudaDevAttrMultiProcessorCount);
  pass.heads_a_block = divisor_up_to(shape.heads / shape.kv_heads,
                                     std::min(cached_heads / kLeastSpread, rounds / kLeastRounds));
  const int sets = shape.batch * shape.heads / pass.heads_a_block;
  pass.spread = divisor_up_to(sets, cached_heads / pass.heads_a_block);

  cudaMemsetAsync(pass.sums, 0, count * sizeof(float), context.stream);
  row_terms_kernel<Dim>
      <<<blocks_for(op.out.count, kThreads * kWide), kThreads, 0, context.stream>>>(
          context.at<Bf16>(op.out), context.at<Bf16>(op.grad_out), context.at<float>(op.log_sums),
          pass.terms, shape);
  constexpr int kBytes = sizeof(AttentionShared<Dim>) + kBoxAlignment;
  cudaFuncSetAttribute(attention_backward_kernel<Dim>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                       kBytes);
  attention_backward_kernel<Dim><<<dim3(pass.spread, shape.seq / kKeys, sets / pass.spread),
                                   3 * kWarpgroup, kBytes, context.stream>>>(pass);
  round_squares_kernel<<<blocks_for(count, kBox * kBox), kWarpgroup, 0, context.stream>>>(
      pass.sums, context.at<Bf16>(op.grad_qkv), shape);
}

}  // namespace

bool supports(const op::AttentionBackward& op) {
  constexpr int kMostBlocksDeep = 65535;
  const op::AttentionShape& shape = op.shape;
  return op.qkv.type == DType::bf16 && (shape.head_dim == 64 || shape.head_dim == 128) &&
         shape.value_size() == shape.head_dim && shape.seq % kKeys == 0 && shape.window == 0 &&
         shape.soft_cap == 0 && !shape.earlier_keys && !op.records.positions &&
         int64_t{shape.batch} * shape.heads <= kMostBlocksDeep &&
         op.scratch.count >= shape.rows() * (shape.qkv_columns() + 2 * shape.heads) &&
         aligned(op.qkv, op.out, op.grad_out, op.grad_qkv, op.scratch) && is_hopper();
}

void launch(const op::AttentionBackward& op, const LaunchContext& context) {
  op.shape.head_dim == 64 ? launch_pass<64>(op, context) : launch_pass<128>(op, context);
}

}  // namespace parorch::cuda::hopper
