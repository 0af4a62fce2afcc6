// Initial weights, the gradient norm and AdamW.
#include "worker/cuda/kernels/adamw.cuh"

namespace parorch::cuda {
namespace {

/// Four fp32 moments are one 16-byte access.
constexpr int kRun = 4;

template <class T>
__global__ void initialize_kernel(T* weight, std::int16_t* remainder, const op::Initialize op) {
  const int64_t i = first_element<1>();
  if (i >= op.weight.count) return;
  const float value = op.mean + op.deviation * random_normal(op.key, op.placement.whole_index(i));
  if (remainder != nullptr) {
    store_master(weight, remainder, i, Floats<1>{value});
  } else {
    weight[i] = static_cast<T>(value);
  }
}

/// A block's chunk of kSquaresChunk elements; indices are 32-bit and counted from its start.
struct Chunk {
  int64_t first = int64_t{blockIdx.x} * op::kSquaresChunk;

  struct Span {
    int begin, end;
    __device__ bool contains(int i) const { return i >= begin && i < end; }
  };

  __device__ int clamp(int64_t i) const {
    return static_cast<int>(max(int64_t{0}, min(i - first, int64_t{op::kSquaresChunk})));
  }
  __device__ Span clamp(Range range) const { return {clamp(range.begin), clamp(range.end)}; }
};

template <int N>
__device__ float squares_in(const Floats<N>& grad, int i, Chunk::Span counted) {
  float sum = 0;
#pragma unroll
  for (int j = 0; j < N; ++j) sum += counted.contains(i + j) ? grad[j] * grad[j] : 0;
  return sum;
}

template <class G, int N>
__global__ void sum_squares_kernel(const G* grad, float* squares, Range range) {
  const Chunk chunk;
  const Chunk::Span counted = chunk.clamp(range);
  float sum = 0;
#pragma unroll 4
  for (int i = counted.begin / N * N + threadIdx.x * N; i < counted.end; i += kThreads * N) {
    sum += squares_in(load<N>(grad + chunk.first + i), i, counted);
  }
  sum = block_reduce(sum);
  if (threadIdx.x == 0) squares[blockIdx.x] = sum;
}

template <class T, class G, int N>
__global__ void __launch_bounds__(kThreads)
    adamw_kernel(const AdamState<T> state, const G* grad, const op::Schedule* schedule_in,
                 const float* total_squares, float* squares, const op::AdamW op) {
  constexpr int kInFlight = 2;
  const Chunk chunk;
  const int count = chunk.clamp(op.grad.count);
  const Chunk::Span decayed = chunk.clamp(op.decayed);
  const Chunk::Span counted = chunk.clamp(op.counted);
  const op::Schedule schedule = *schedule_in;
  if (!schedule.is_due()) return;
  const float decay = schedule.lr * op.weight_decay;
  const float scale = op::clip_factor(total_squares, op.clip);
  float sum = 0;
  for (int first = threadIdx.x * N; first < count; first += kInFlight * kThreads * N) {
    AdamRun<T, N> runs[kInFlight];
    Pack<G, N> grads[kInFlight];
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
      const int i = first + r * kThreads * N;
      if (i >= count) continue;
      grads[r] = load_raw<N>(grad + chunk.first + i);
      runs[r].fetch(state, chunk.first + i);
    }
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
      const int i = first + r * kThreads * N;
      if (i >= count) continue;
      Floats<N> g = widen(grads[r]);
      sum += squares_in(g, i, counted);
#pragma unroll
      for (int j = 0; j < N; ++j) g[j] *= scale;
      runs[r].update(state, chunk.first + i, g, schedule,
                     [&](int j) { return decayed.contains(i + j) ? decay : 0; });
    }
  }
  if (squares == nullptr) return;
  sum = block_reduce(sum);
  if (threadIdx.x == 0) squares[blockIdx.x] = sum;
}

}  // namespace

void launch(const op::Initialize& op, const LaunchContext& context) {
  with_type(op.weight.type, [&]<class T>(T) {
    initialize_kernel<<<blocks_for(op.weight.count, kThreads), kThreads, 0, context.stream>>>(
        context.at<T>(op.weight), context.at<std::int16_t>(op.remainder), op);
  });
}

void launch(const op::SumSquares& op, const LaunchContext& context) {
  const bool wide = op.grad.count % kWide == 0 && aligned(op.grad);
  with_type_and_width(op.grad.type, wide, [&]<class G>(G, auto n) {
    sum_squares_kernel<G, n()>
        <<<blocks_for(op.grad.count, op::kSquaresChunk), kThreads, 0, context.stream>>>(
            context.at<G>(op.grad), context.at<float>(op.squares), op.counted);
  });
}

void launch(const op::AdamW& op, const LaunchContext& context) {
  const bool wide =
      op.grad.count % kRun == 0 && aligned(op.grad, op.weight, op.remainder, op.mean, op.square);
  with_type(op.weight.type, [&]<class T>(T) {
    with_type_and_width<kRun>(op.grad.type, wide, [&]<class G>(G, auto n) {
      adamw_kernel<T, G, n()>
          <<<blocks_for(op.grad.count, op::kSquaresChunk), kThreads, 0, context.stream>>>(
              state_of<T>(op, context), context.at<G>(op.grad),
              context.at<op::Schedule>(op.schedule), context.at<float>(op.total_squares),
              context.at<float>(op.squares), op);
    });
  });
}

}  // namespace parorch::cuda
