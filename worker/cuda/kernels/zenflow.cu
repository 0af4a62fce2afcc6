// The device's part of ZenFlow: choosing columns, updating them, and summing the gradients.
#include "worker/cuda/kernels/device.cuh"

namespace parorch::cuda {
namespace {

/// A block is kWarp columns wide, and its y axis shares out the rows.
template <class G>
__global__ void score_kernel(const G* grad, float* scores, const MatrixSlice strip) {
  const int64_t column = first_element<1>();
  const int64_t rows = column < strip.width ? strip.rows() : 0;
  Floats<1> sum{};
  for (int64_t row = threadIdx.y; row < rows; row += blockDim.y) {
    if (const int64_t i = strip.index(row, column); i >= 0)
      sum[0] += fabsf(static_cast<float>(grad[i]));
  }
  sum = column_reduce(sum);
  if (threadIdx.y == 0 && column < strip.width) scores[column] += sum[0];
}

__global__ void select_kernel(const float* scores, float* kept, const op::SelectColumns op) {
  const int64_t j = first_element<1>();
  if (j < op.kept.count) kept[j] = op.keeps(scores, j) ? 1 : 0;
}

/// One warp.
__global__ void list_kernel(const float* kept, int width, std::int32_t* columns, int slots) {
  const int lane = static_cast<int>(threadIdx.x);
  int listed = 0;
  for (int first = 0; first < width; first += kWarp) {
    const bool own = first + lane < width && kept[first + lane] != 0;
    const unsigned all = __ballot_sync(kAllLanes, own);
    const int slot = listed + __popc(all & ((1U << lane) - 1));
    if (own && slot < slots) columns[slot] = first + lane + 1;
    listed += __popc(all);
  }
  for (int slot = listed + lane; slot < slots; slot += kWarp) columns[slot] = 0;
}

__global__ void count_kernel(const float* kept, float* updates, float* corrections,
                             const op::CountUpdates op) {
  const int64_t column = first_element<1>();
  if (column < op.kept.count) op.count(kept, updates, corrections, column);
}

/// A thread for each slot of each row.
template <class T, class G>
__global__ void kept_adamw_kernel(const std::int32_t* columns, float* state, T* weight,
                                  const G* grad, const op::Schedule* schedule,
                                  const float* corrections, const float* total_squares,
                                  const op::KeptAdamW op) {
  const int64_t plane = op.state.count / 3;
  const int64_t at = first_element<1>();
  if (at >= plane) return;
  const int64_t row = at / op.columns.count;
  const int64_t column = columns[at - row * op.columns.count] - 1;
  const int64_t i = op.strip.index(row, column);
  if (i < 0) return;
  float master = state[at];
  if (grad != nullptr) {
    const float lr = schedule->lr;
    const float g = op::clip_factor(total_squares, op.clip) * static_cast<float>(grad[i]);
    float mean = state[plane + at];
    float square = state[2 * plane + at];
    master = op::adamw_step(master, g, mean, square, lr, corrections[2 * column],
                            corrections[2 * column + 1], lr * op.weight_decay);
    state[at] = master;
    state[plane + at] = mean;
    state[2 * plane + at] = square;
  }
  if constexpr (std::is_same_v<T, float>) {
    weight[i] = master;
  } else {
    weight[i] = __ushort_as_bfloat16(split_float(master).bf16);
  }
}

template <class S, class G, int N>
__global__ void accumulate_kernel(const G* grad, const float* total_squares, float clip, S* sum,
                                  int64_t count) {
  const int64_t i = first_element<N>();
  if (i >= count) return;
  const float scale = op::clip_factor(total_squares, clip);
  const Floats<N> more = load<N>(grad + i);
  Floats<N> total = load<N>(sum + i);
#pragma unroll
  for (int j = 0; j < N; ++j) total[j] += scale * more[j];
  store(sum + i, total);
}

}  // namespace

void launch(const op::ScoreColumns& op, const LaunchContext& context) {
  const dim3 block(kWarp, kWarp);
  with_type(op.grad.type, [&]<class G>(G) {
    score_kernel<<<blocks_for(op.strip.width, kWarp), block, column_bytes(block, 1),
                   context.stream>>>(context.at<G>(op.grad), context.at<float>(op.scores),
                                     op.strip);
  });
}

void launch(const op::SelectColumns& op, const LaunchContext& context) {
  select_kernel<<<blocks_for(op.kept.count, kThreads), kThreads, 0, context.stream>>>(
      context.at<float>(op.scores), context.at<float>(op.kept), op);
}

void launch(const op::ListColumns& op, const LaunchContext& context) {
  list_kernel<<<1, kWarp, 0, context.stream>>>(
      context.at<float>(op.kept), static_cast<int>(op.kept.count),
      context.at<std::int32_t>(op.columns), static_cast<int>(op.columns.count));
}

void launch(const op::CountUpdates& op, const LaunchContext& context) {
  count_kernel<<<blocks_for(op.kept.count, kThreads), kThreads, 0, context.stream>>>(
      context.at<float>(op.kept), context.at<float>(op.updates), context.at<float>(op.corrections),
      op);
}

void launch(const op::KeptAdamW& op, const LaunchContext& context) {
  with_type(op.weight.type, [&]<class T>(T) {
    with_type(op.grad.type, [&]<class G>(G) {
      kept_adamw_kernel<T, G>
          <<<blocks_for(op.state.count / 3, kThreads), kThreads, 0, context.stream>>>(
              context.at<std::int32_t>(op.columns), context.at<float>(op.state),
              context.at<T>(op.weight), context.at<G>(op.grad),
              context.at<op::Schedule>(op.schedule), context.at<float>(op.corrections),
              context.at<float>(op.total_squares), op);
    });
  });
}

void launch(const op::Accumulate& op, const LaunchContext& context) {
  const bool wide = op.sum.count % kWide == 0 && aligned(op.grad, op.sum);
  with_type(op.sum.type, [&]<class S>(S) {
    with_type_and_width(op.grad.type, wide, [&]<class G>(G, auto n) {
      accumulate_kernel<S, G, n()>
          <<<blocks_for(op.sum.count, kThreads * n()), kThreads, 0, context.stream>>>(
              context.at<G>(op.grad), context.at<float>(op.total_squares), op.clip,
              context.at<S>(op.sum), op.sum.count);
    });
  });
}

}  // namespace parorch::cuda
