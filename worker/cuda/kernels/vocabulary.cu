// The embedding and the loss, on this rank's part of the vocabulary.
#include "worker/cuda/kernels/activation.cuh"

namespace parorch::cuda {
namespace {

template <class T, int N>
__global__ void embed_kernel(const int* ids, const T* table, const T* positions, T* out,
                             int64_t count, int64_t columns, Range vocab, int seq) {
  const int64_t i = first_element<N>();
  if (i >= count) return;
  const int64_t row = i / columns;
  const int64_t column = i % columns;
  Floats<N> sum{};
  if (vocab.contains(ids[row])) sum = load<N>(table + (ids[row] - vocab.begin) * columns + column);
  if (positions != nullptr) sum += load<N>(positions + row % seq * columns + column);
  store(out + i, sum);
}

/// Calls `visit(i)` for each set bit, from the lowest on, while it returns true.
template <class Visit>
__device__ bool for_each_bit(unsigned bits, Visit visit) {
  for (; bits != 0; bits &= bits - 1) {
    if (!visit(__ffs(static_cast<int>(bits)) - 1)) return false;
  }
  return true;
}

/// A block has one token and a strip of columns. Only an id's first token goes on, and sums the
/// rows of all its repeats in order: no atomics, and one rounding.
template <class In, class Out, int N>
__global__ void embed_backward_kernel(const int* ids, const In* grad_out, Out* grad_table, int rows,
                                      int64_t columns, Range vocab) {
  __shared__ unsigned repeats[kThreads];  // A bit for each token of a stretch.
  const int row = blockIdx.x;
  const int id = ids[row];
  if (!vocab.contains(id)) return;
  const int lane = threadIdx.x % kWarp;
  const int64_t column = (int64_t{blockIdx.y} * kThreads + threadIdx.x) * N;
  Floats<N> sum{};
  for (int first = 0; first < rows; first += kThreads * kWarp) {
    __syncthreads();
#pragma unroll 16
    for (int word = threadIdx.x / kWarp; word < kThreads; word += kThreads / kWarp) {
      const int own = first + word * kWarp + lane;
      const unsigned found = __ballot_sync(kAllLanes, ids[min(own, rows - 1)] == id && own < rows);
      if (lane == 0) repeats[word] = found;
    }
    __syncthreads();
    for (int words = 0; words < kThreads; words += kWarp) {
      const auto add_word = [&](int word) {
        return for_each_bit(repeats[words + word], [&](int bit) {
          const int other = first + (words + word) * kWarp + bit;
          if (other >= row && column < columns) sum += load<N>(grad_out + other * columns + column);
          return other >= row;
        });
      };
      if (!for_each_bit(__ballot_sync(kAllLanes, repeats[words + lane] != 0), add_word)) return;
    }
  }
  if (column >= columns) return;
  Out* target = grad_table + (id - vocab.begin) * columns + column;
  sum += load<N>(target);
  store(target, sum);
}

constexpr int kLossThreads = 1024;

/// e^(x - shift). The loss's kernels are bound by their instructions, and for bf16 this is two.
template <class T>
__device__ float exp_for(float x, float shift) {
  return std::is_same_v<T, Bf16> ? fast_exp2(fmaf(x, kLog2E, -shift * kLog2E)) : expf(x - shift);
}

struct RowStats {
  float largest, sum, target;
};

template <int N>
__device__ void fill_from(Floats<N>& values, int first, float value) {
#pragma unroll
  for (int j = 0; j < N; ++j) values[j] = j < first ? values[j] : value;
}

template <class T>
__device__ T* row_cache() {
  extern __shared__ float4 cached_logits[];
  return reinterpret_cast<T*>(cached_logits);
}

/// The block's row, in one pass, of which it leaves the first `cached` logits in `row_cache`. A
/// thread's sum is relative to the largest logit it has yet seen.
template <int N, class T>
__device__ RowStats row_stats(const T* logits, int64_t target, Range vocab, float cap,
                              int cached = 0) {
  const auto real = static_cast<int>(vocab.size());
  const float own_target =
      vocab.contains(target)
          ? soft_capped<T>(static_cast<float>(logits[target - vocab.begin]), cap).value
          : 0;
  constexpr float kLowest = -0x1p100F;  // Its product with kLog2E is exact.
  float largest = kLowest;
  float sum = 0;
#pragma unroll 4
  for (int i = threadIdx.x * N; i < real; i += kLossThreads * N) {
    const Pack<T, N> stored = load_raw<N>(logits + i);
    if (i < cached) store_raw(row_cache<T>() + i, stored);
    Floats<N> values = widen(stored);
    const float before = largest;
#pragma unroll
    for (int j = 0; j < N; ++j) values[j] = soft_capped<T>(values[j], cap).value;
    if (i + N > real) fill_from(values, real - i, -INFINITY);
#pragma unroll
    for (int j = 0; j < N; ++j) largest = fmaxf(largest, values[j]);
    sum *= exp_for<T>(before, largest);
#pragma unroll
    for (int j = 0; j < N; ++j) sum += exp_for<T>(values[j], largest);
  }
  const float overall = block_reduce(largest, Larger{}, kLowest);
  sum = block_reduce(sum * exp_for<T>(largest, overall));
  return {real > 0 ? overall : -INFINITY, sum, own_target};
}

__device__ RowStats merged_stats(const RowStats* stats, int ranks) {
  RowStats all{-INFINITY, 0, 0};
  const auto of_rank = [&](int rank) { return stats[int64_t{rank} * gridDim.x + blockIdx.x]; };
  for (int rank = 0; rank < ranks; ++rank) all.largest = fmaxf(all.largest, of_rank(rank).largest);
  for (int rank = 0; rank < ranks; ++rank) {
    all.sum += of_rank(rank).sum * expf(of_rank(rank).largest - all.largest);
    all.target += of_rank(rank).target;
  }
  return all;
}

template <class T, int N>
__global__ void __launch_bounds__(kLossThreads)
    logit_stats_kernel(const T* logits, const int* targets, RowStats* stats, int columns,
                       Range vocab, float cap) {
  const RowStats own =
      row_stats<N>(logits + int64_t{blockIdx.x} * columns, targets[blockIdx.x], vocab, cap);
  if (threadIdx.x == 0) stats[blockIdx.x] = own;
}

/// One block a row. What of it shared memory cannot hold is still in L2 when it is read again.
template <class T, int N, bool Capped>
__global__ void __launch_bounds__(kLossThreads)
    cross_entropy_kernel(T* logits, const int* targets, const RowStats* stats, int ranks,
                         float* losses, int columns, Range vocab, float scale, const int* counted,
                         float soft_cap, int cached) {
  const float cap = Capped ? soft_cap : 0;
  logits += int64_t{blockIdx.x} * columns;
  const int64_t target = targets[blockIdx.x];
  const RowStats all =
      ranks > 0 ? merged_stats(stats, ranks) : row_stats<N>(logits, target, vocab, cap, cached);
  const float weight = target < 0 ? 0 : counted != nullptr ? 1 / static_cast<float>(*counted) : 1;
  if (threadIdx.x == 0) losses[blockIdx.x] = weight * (logf(all.sum) + (all.largest - all.target));
  scale *= weight;
  const auto real = static_cast<int>(vocab.size());
  const auto hot = static_cast<int>(target - vocab.begin);
  const float share = scale / all.sum;
#pragma unroll 4
  for (int i = threadIdx.x * N; i < columns; i += kLossThreads * N) {
    Floats<N> values = load<N>(i < cached ? row_cache<T>() + i : logits + i);
    Floats<N> slopes;
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const Curve logit = soft_capped<T>(values[j], cap);
      slopes[j] = logit.slope;
      values[j] = exp_for<T>(logit.value, all.largest) * share * logit.slope;
    }
    if (i + N > real || (hot >= i && hot < i + N)) {
#pragma unroll
      for (int j = 0; j < N; ++j) values[j] -= i + j == hot ? scale * slopes[j] : 0;
      fill_from(values, real - i, 0);
    }
    store(logits + i, values);
  }
}

}  // namespace

void launch(const op::Embed& op, const LaunchContext& context) {
  const int64_t columns = op.out.count / op.ids.count;
  const bool wide = columns % kWide == 0 && aligned(op.table, op.positions, op.out);
  with_type_and_width(op.out.type, wide, [&]<class T>(T, auto n) {
    embed_kernel<T, n()><<<blocks_for(op.out.count, kThreads * n), kThreads, 0, context.stream>>>(
        context.at<int>(op.ids), context.at<T>(op.table), context.at<T>(op.positions),
        context.at<T>(op.out), op.out.count, columns, op.vocab, op.seq);
  });
}

void launch(const op::EmbedBackward& op, const LaunchContext& context) {
  const int64_t columns = op.grad_out.count / op.ids.count;
  const bool wide = columns % kWide == 0 && aligned(op.grad_out, op.grad_table);
  with_type(op.grad_table.type, [&]<class Out>(Out) {
    with_type_and_width(op.grad_out.type, wide, [&]<class In>(In, auto n) {
      const dim3 grid(blocks_for(op.ids.count, 1), blocks_for(columns, kThreads * n));
      embed_backward_kernel<In, Out, n()><<<grid, kThreads, 0, context.stream>>>(
          context.at<int>(op.ids), context.at<In>(op.grad_out), context.at<Out>(op.grad_table),
          static_cast<int>(op.ids.count), columns, op.vocab);
    });
  });
}

void launch(const op::LogitStats& op, const LaunchContext& context) {
  const auto columns = static_cast<int>(op.logits.count / op.targets.count);
  const bool wide = columns % kWide == 0 && aligned(op.logits);
  with_type_and_width(op.logits.type, wide, [&]<class T>(T, auto n) {
    logit_stats_kernel<T, n()>
        <<<blocks_for(op.targets.count, 1), kLossThreads, 0, context.stream>>>(
            context.at<T>(op.logits), context.at<int>(op.targets), context.at<RowStats>(op.stats),
            columns, op.vocab, op.soft_cap);
  });
}

void launch(const op::CrossEntropy& op, const LaunchContext& context) {
  const auto columns = static_cast<int>(op.logits.count / op.targets.count);
  const auto ranks = static_cast<int>(op.stats.count / (3 * op.targets.count));
  const bool wide = columns % kWide == 0 && aligned(op.logits);
  with_type_and_width(op.logits.type, wide, [&]<class T>(T, auto n) {
    const auto kernel =
        op.soft_cap != 0 ? cross_entropy_kernel<T, n(), true> : cross_entropy_kernel<T, n(), false>;
    constexpr int kOwnBytes = 1024;
    const int room =
        (device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kOwnBytes) / sizeof(T);
    const int cached = ranks > 0 ? 0 : std::min<int>(op.vocab.size(), room) / kWide * kWide;
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, room * sizeof(T));
    kernel<<<blocks_for(op.targets.count, 1), kLossThreads, cached * sizeof(T), context.stream>>>(
        context.at<T>(op.logits), context.at<int>(op.targets), context.at<RowStats>(op.stats),
        ranks, context.at<float>(op.losses), columns, op.vocab, op.scale,
        context.at<int>(op.counted), op.soft_cap, cached);
  });
}

}  // namespace parorch::cuda
