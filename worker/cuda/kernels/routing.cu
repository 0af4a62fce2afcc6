// Choosing experts, sorting tokens by them, and moving their rows there and back. Nothing here uses
// atomics, so a token's row and every sum are the same in each run.
#include "common/program/routing.hpp"
#include "worker/cuda/kernels/device.cuh"

namespace parorch::cuda {
namespace {

struct WarpTeam {
  static constexpr int kLanes = kWarp;
  int lane = static_cast<int>(threadIdx.x % kWarp);

  __device__ static void sync() { __syncwarp(); }
  __device__ static float sum(float x) { return warp_reduce(x); }
  __device__ static op::Candidate best(op::Candidate own) {
#pragma unroll
    for (int step = kWarp / 2; step > 0; step /= 2) {
      const op::Candidate other{__shfl_xor_sync(kAllLanes, own.score, step),
                                __shfl_xor_sync(kAllLanes, own.index, step)};
      if (other.beats(own)) own = other;
    }
    return own;
  }
};

/// A warp has a token.
constexpr int kRoutedAtOnce = 4;

__device__ float* scratch_of_warp(const op::RouterRule& rule) {
  extern __shared__ float routing_memory[];
  return routing_memory + threadIdx.x / kWarp * op::routing_scratch(rule);
}

template <class T>
__global__ void route_kernel(const T* bias, const float* selection_bias, float* logits,
                             int* choices, float* gates, const op::Route op) {
  const op::RouterRule& rule = op.rule;
  const int64_t t = warp_index();
  if (t * rule.experts >= op.logits.count) return;
  logits += t * rule.experts;
  for (int e = threadIdx.x % kWarp; bias != nullptr && e < rule.experts; e += kWarp)
    logits[e] += static_cast<float>(bias[e]);
  op::route_token(WarpTeam(), rule, logits, selection_bias, op.first_choice_of(t),
                  scratch_of_warp(rule), choices + t * rule.top_k, gates + t * rule.top_k);
}

template <class T>
__global__ void route_backward_kernel(const float* logits, const int* choices,
                                      const float* grad_gates, const float* counts, T* grad_logits,
                                      const op::RouteBackward op) {
  const op::RouterRule& rule = op.rule;
  const int64_t t = warp_index();
  if (t * rule.experts >= op.logits.count) return;
  float* scratch = scratch_of_warp(rule);
  op::route_token_backward(WarpTeam(), rule, logits + t * rule.experts, choices + t * rule.top_k,
                           grad_gates + t * rule.top_k, counts, op.balance_weight, scratch);
  for (int e = threadIdx.x % kWarp; e < rule.experts; e += kWarp)
    grad_logits[t * rule.experts + e] = static_cast<T>(scratch[e]);
}

template <class Kernel, class Op, class... Arguments>
void launch_routing(Kernel kernel, const Op& op, cudaStream_t stream, Arguments... arguments) {
  const std::size_t bytes = sizeof(float) * kRoutedAtOnce * op::routing_scratch(op.rule);
  kernel<<<blocks_for(op.logits.count / op.rule.experts, kRoutedAtOnce), kRoutedAtOnce * kWarp,
           bytes, stream>>>(arguments..., op);
}

/// A block has an expert, and each of its warps a stretch of the choices.
constexpr int kSortThreads = kWarp * kWarp;

/// Calls `visit(i, earlier)` for the choices of the block's expert in this warp's stretch, with how
/// many came before in it. Returns how many there are.
template <class Visit>
__device__ int scan_choices(const int* __restrict__ choices, int count, Visit visit) {
  constexpr int kInFlight = 8;
  const int lane = threadIdx.x % kWarp;
  const int stretch = (count + kWarp - 1) / kWarp;
  const int begin = threadIdx.x / kWarp * stretch;
  const int end = min(count, begin + stretch);
  int found = 0;
  for (int first = begin; first < end; first += kInFlight * kWarp) {
    int experts[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j)
      experts[j] = first + j * kWarp + lane < end ? choices[first + j * kWarp + lane] : -1;
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const bool own = experts[j] == static_cast<int>(blockIdx.x);
      const unsigned lanes = __ballot_sync(kAllLanes, own);
      if (own) visit(first + j * kWarp + lane, found + __popc(lanes & ((1U << lane) - 1)));
      found += __popc(lanes);
    }
  }
  return found;
}

/// The choices of the block's expert in the stretches of the warps before `warps`.
__device__ int count_choices(const int* choices, int count, unsigned warps) {
  __shared__ int of_warp[kWarp];
  const int found = scan_choices(choices, count, [](int /*i*/, int /*earlier*/) {});
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = found;
  __syncthreads();
  return __reduce_add_sync(kAllLanes,
                           threadIdx.x % kWarp < warps ? of_warp[threadIdx.x % kWarp] : 0);
}

__global__ void __launch_bounds__(kSortThreads)
    count_tokens_kernel(const int* choices, float* counts, const op::SortTokens op) {
  const int chosen = count_choices(choices, op.choices.count, kWarp);
  if (threadIdx.x != 0) return;
  counts[blockIdx.x] = static_cast<float>(chosen);
  counts[gridDim.x + blockIdx.x] = static_cast<float>(max(0, chosen - op.capacity));
}

__global__ void __launch_bounds__(kSortThreads)
    place_tokens_kernel(const int* choices, const float* counts, int* slots, int* row_experts,
                        int* offsets, const op::SortTokens op) {
  const int expert = blockIdx.x;
  const int within = expert % op.per_part;
  int start = 0;
  for (int e = expert - within + threadIdx.x % kWarp; e < expert; e += kWarp)
    start += op.rows_for(static_cast<int>(counts[e]));
  start = expert / op.per_part * op.rows_a_part() + __reduce_add_sync(kAllLanes, start);
  if (offsets != nullptr && threadIdx.x == 0) {
    if (expert == 0) offsets[0] = 0;
    offsets[expert + 1] = start + op.rows_for(static_cast<int>(counts[expert]));
  }
  const int before = count_choices(choices, op.choices.count, threadIdx.x / kWarp);
  scan_choices(choices, op.choices.count, [&](int i, int earlier) {
    if (before + earlier >= op.capacity) return;
    slots[i] = start + before + earlier;
    row_experts[start + before + earlier] = within;
  });
}

template <class T>
struct PermuteOperands {
  const T *x, *outputs;
  const int *slots, *row_experts, *rows;
  const float* gates;
  T* out;
  float* grad_gates;
  int64_t choices;
  int columns, top_k;
};

/// A warp has a choice, so a block reads its few tokens from memory once. Further warps each look
/// for padding in kWarp rows.
template <class T, int N>
__global__ void permute_kernel(const PermuteOperands<T> in) {
  const int lane = threadIdx.x % kWarp;
  const int64_t choice = warp_index();
  if (choice >= in.choices) {
    const int64_t first = (choice - in.choices) * kWarp;
    if (in.row_experts == nullptr || first >= *in.rows) return;
    for (unsigned empty = __ballot_sync(kAllLanes, in.row_experts[first + lane] < 0); empty != 0;
         empty &= empty - 1) {
      T* row = in.out + (first + __ffs(static_cast<int>(empty)) - 1) * in.columns;
      for (int c = lane * N; c < in.columns; c += kWarp * N) store(row + c, Floats<N>{});
    }
    return;
  }
  const int64_t row = in.slots != nullptr ? in.slots[choice] : choice;
  const float gate = in.gates != nullptr ? in.gates[choice] : 1;
  const T* __restrict__ x = in.x + choice / in.top_k * in.columns;
  const T* __restrict__ outputs = in.outputs;
  T* __restrict__ out = in.out;
  float sum = 0;
#pragma unroll 4
  for (int c = lane * N; c < (row >= 0 ? in.columns : 0); c += kWarp * N) {
    Floats<N> values = load<N>(x + c);
    if (outputs != nullptr) sum += dot(values, load<N>(outputs + row * in.columns + c));
    values *= gate;
    store(out + row * in.columns + c, values);
  }
  if (in.grad_gates == nullptr) return;
  sum = warp_reduce(sum);
  if (lane == 0) in.grad_gates[choice] = sum;
}

template <class T, int N>
__global__ void unpermute_kernel(const T* __restrict__ rows, const int* __restrict__ slots,
                                 const float* __restrict__ gates, const T* addend, T* out,
                                 int64_t count, int columns, int top_k) {
  const int64_t i = first_element<N>();
  if (i >= count) return;
  const int64_t token = i / columns;
  rows += i - token * columns;
  Floats<N> sum = addend != nullptr ? load<N>(addend + i) : Floats<N>{};
#pragma unroll 4
  for (int64_t choice = token * top_k; choice < (token + 1) * top_k; ++choice) {
    const int64_t row = slots != nullptr ? slots[choice] : choice;
    Floats<N> values = row >= 0 ? load<N>(rows + row * columns) : Floats<N>{};
    if (gates != nullptr) values *= gates[choice];
    sum += values;
  }
  store(out + i, sum);
}

}  // namespace

void launch(const op::Route& op, const LaunchContext& context) {
  with_type(op.bias.type, [&]<class T>(T) {
    launch_routing(route_kernel<T>, op, context.stream, context.at<T>(op.bias),
                   context.at<float>(op.selection_bias), context.at<float>(op.logits),
                   context.at<int>(op.choices), context.at<float>(op.gates));
  });
}

void launch(const op::RouteBackward& op, const LaunchContext& context) {
  with_type(op.grad_logits.type, [&]<class T>(T) {
    launch_routing(route_backward_kernel<T>, op, context.stream, context.at<float>(op.logits),
                   context.at<int>(op.choices), context.at<float>(op.grad_gates),
                   context.at<float>(op.counts), context.at<T>(op.grad_logits));
  });
}

void launch(const op::SortTokens& op, const LaunchContext& context) {
  for (const Tensor& unset : {op.slots, op.row_experts})
    cudaMemsetAsync(context.at(unset), -1, unset.bytes(), context.stream);
  count_tokens_kernel<<<op.experts(), kSortThreads, 0, context.stream>>>(
      context.at<int>(op.choices), context.at<float>(op.counts), op);
  place_tokens_kernel<<<op.experts(), kSortThreads, 0, context.stream>>>(
      context.at<int>(op.choices), context.at<float>(op.counts), context.at<int>(op.slots),
      context.at<int>(op.row_experts), context.at<int>(op.offsets), op);
}

void launch(const op::Permute& op, const LaunchContext& context) {
  const bool wide = op.columns % kWide == 0 && aligned(op.x, op.out, op.outputs);
  with_type_and_width(op.x.type, wide, [&]<class T>(T, auto n) {
    const PermuteOperands<T> in{.x = context.at<T>(op.x),
                                .outputs = context.at<T>(op.outputs),
                                .slots = context.at<int>(op.slots),
                                .row_experts = context.at<int>(op.row_experts),
                                .rows = context.at<int>(op.rows.end()),
                                .gates = context.at<float>(op.gates),
                                .out = context.at<T>(op.out),
                                .grad_gates = context.at<float>(op.grad_gates),
                                .choices = op.x.count / op.columns * op.top_k(),
                                .columns = static_cast<int>(op.columns),
                                .top_k = op.top_k()};
    permute_kernel<T, n()>
        <<<blocks_for(in.choices + op.row_experts.count / kWarp, kThreads / kWarp), kThreads, 0,
           context.stream>>>(in);
  });
}

void launch(const op::Unpermute& op, const LaunchContext& context) {
  const bool wide = op.columns % kWide == 0 && aligned(op.rows, op.addend, op.out);
  with_type_and_width(op.out.type, wide, [&]<class T>(T, auto n) {
    unpermute_kernel<T, n()>
        <<<blocks_for(op.out.count, kThreads * n), kThreads, 0, context.stream>>>(
            context.at<T>(op.rows), context.at<int>(op.slots), context.at<float>(op.gates),
            context.at<T>(op.addend), context.at<T>(op.out), op.out.count,
            static_cast<int>(op.columns), op.top_k());
  });
}

}  // namespace parorch::cuda
