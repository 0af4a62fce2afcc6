// Dense matmuls whose epilogue's warps run AdamW: on the matmul's own result, or on other weights.
#include "worker/cuda/hopper/dense.cuh"
#include "worker/cuda/hopper/matmuls.hpp"
#include "worker/cuda/kernels/adamw.cuh"

namespace parorch::cuda::hopper {
namespace {

struct AdamWEpilogue {
  static_assert(kRowsToASum * kTileColumns == op::kSquaresChunk);
  static constexpr int kRun = 4;
  static constexpr int kRunsInRow = kTileColumns / (kWarp * kRun);
  static constexpr int kRuns = kRowsInFlight * kRunsInRow;

  AdamState<Bf16> state;
  Bf16* grad;
  const op::Schedule* schedule;
  float* squares;
  float weight_decay;
  bool accumulate, counted, store_gradient;

  /// Three warps cannot keep memory busy by their loads alone. Reaching further ahead is slower,
  /// and so are evict-first loads and stores.
  __device__ void prefetch(const TileSlice& strip, int first) const {
    prefetch_rows(strip, first, state.weight, state.remainder, state.mean, state.square);
  }

  __device__ void prefetch(const TileSlice& strip) const { prefetch(strip, 0); }

  __device__ void finish(const TileSlice& strip) const {
    const op::Schedule now = *schedule;
    const auto column = [](int run) { return (run % kRunsInRow * kWarp + lane()) * kRun; };
    float sum = 0;
#pragma unroll 1
    for (int first = 0; first < strip.rows; first += kRowsInFlight) {
      const int64_t base = strip.index(first, 0);
      const auto index = [&](int run) { return base + (run / kRunsInRow * strip.n + column(run)); };
      AdamRun<Bf16, kRun> runs[kRuns];
      Pack<Bf16, kRun> earlier[kRuns] = {};
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        runs[run].fetch(state, index(run));
        if (accumulate) earlier[run] = load_raw<kRun>(grad + index(run));
      }
      prefetch(strip, first + kRowsInFlight);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        Floats<kRun> g = load<kRun>(&strip.values[first + run / kRunsInRow][column(run)]);
        g += widen(earlier[run]);
        const Pack<Bf16, kRun> rounded = narrow<Bf16>(g);
        if (store_gradient) store_raw(grad + index(run), rounded);
        g = widen(rounded);
#pragma unroll
        for (int j = 0; j < kRun; ++j) sum += g[j] * g[j];
        runs[run].update(state, index(run), g, now, [&](int) { return now.lr * weight_decay; });
      }
    }
    write_sum(strip, counted ? warp_reduce(sum) : 0, [&](int i, float value) {
      if (lane() == 0) squares[(int64_t{i} * strip.n + strip.column) / kTileColumns] = value;
    });
  }
};

bool all_or_none(Range range, int64_t count) { return range.size() == 0 || range.size() == count; }

/// Each strip has a share of an update, which it makes while it waits for its values.
struct UpdateBesideEpilogue {
  static constexpr int kRun = 4;
  static constexpr int kRuns = 8;
  static constexpr int kAtOnce = kRuns * kWarp * kRun;

  StoreEpilogue<Bf16> store;
  AdamState<Bf16> state;
  const Bf16* grad;
  const op::Schedule* schedule;
  const float* total_squares;
  int64_t count, strips;
  Range decayed;
  float weight_decay, clip;

  __device__ void ask_l2(int64_t first, int64_t end) const {
    if (lane() != 0 || first >= end) return;
    const auto ask = [&]<class... T>(const T*... arrays) {
      (prefetch_to_l2(arrays + first, sizeof(T) * min(int64_t{kAtOnce}, end - first)), ...);
    };
    ask(grad, state.weight, state.remainder, state.mean, state.square);
  }

  __device__ void update(int64_t begin, int64_t end, const op::Schedule& now) const {
    const float scale = op::clip_factor(total_squares, clip);
    const float decay = now.lr * weight_decay;
#pragma unroll 1
    for (int64_t first = begin; first < end; first += kAtOnce) {
      const auto within = [&](int64_t i) {
        return static_cast<int>(max(int64_t{0}, min(i - first, int64_t{kAtOnce})));
      };
      const int left = within(end), from = within(decayed.begin), to = within(decayed.end);
      const auto place = [](int run) { return (run * kWarp + lane()) * kRun; };
      AdamRun<Bf16, kRun> runs[kRuns];
      Pack<Bf16, kRun> grads[kRuns];
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (place(run) >= left) continue;
        runs[run].fetch(state, first + place(run));
        grads[run] = load_raw<kRun>(grad + first + place(run));
      }
      ask_l2(first + kAtOnce, end);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const int i = place(run);
        if (i >= left) continue;
        Floats<kRun> g = widen(grads[run]);
        g *= scale;
        runs[run].update(state, first + i, g, now,
                         [&](int j) { return i + j >= from && i + j < to ? decay : 0; });
      }
    }
  }

  __device__ void prefetch(const TileSlice& strip) const {
    const op::Schedule now = *schedule;
    const int64_t tile = (int64_t{strip.row / kTileRows} * strip.n + strip.column) / kTileColumns;
    const int64_t own = tile * kStrips + strip.number;
    const auto start = [&](int64_t i) {
      return min(count, ceil_div(count, kAtOnce) * i / strips * kAtOnce);
    };
    if (now.is_due()) update(start(own), start(own + 1), now);
    store.prefetch(strip);
  }

  __device__ void finish(const TileSlice& strip) const { store.finish(strip); }
};

void launch_beside(const op::Matmul& matmul, const op::AdamW& update,
                   const LaunchContext& context) {
  const UpdateBesideEpilogue epilogue{
      .store = storing(matmul, context),
      .state = state_of<Bf16>(update, context),
      .grad = context.at<Bf16>(update.grad),
      .schedule = context.at<op::Schedule>(update.schedule),
      .total_squares = context.at<float>(update.total_squares),
      .count = update.grad.count,
      .strips = matmul.out.count / (kTileRows * kTileColumns) * kStrips,
      .decayed = update.decayed,
      .weight_decay = update.weight_decay,
      .clip = update.clip};
  is_fp8(matmul.a.type) ? launch_matmul<false, true, Inputs::e4m3>(matmul, epilogue, context)
                        : launch_matmul<false, true>(matmul, epilogue, context);
}

}  // namespace

bool supports(const op::Matmul& matmul, const op::AdamW& then) {
  if (then.total_squares) {
    return !matmul.gelu && !then.squares && then.grad.type == DType::bf16 &&
           then.grad.count % kWide == 0 &&
           aligned(then.grad, then.weight, then.remainder, then.mean, then.square) &&
           (fits(matmul, false, true) || fits(matmul, false, true, DType::e4m3));
  }
  return then.grad == matmul.out && (!matmul.addend || matmul.addend == matmul.out) &&
         !matmul.bias && !matmul.gelu && then.squares &&
         all_or_none(then.decayed, then.grad.count) && all_or_none(then.counted, then.grad.count) &&
         aligned(then.weight, then.remainder, then.mean, then.square) && fits(matmul, true, false);
}

void launch(const op::Matmul& matmul, const op::AdamW& then, bool store_gradient,
            const LaunchContext& context) {
  if (then.total_squares) return launch_beside(matmul, then, context);
  const AdamWEpilogue epilogue{.state = state_of<Bf16>(then, context),
                               .grad = context.at<Bf16>(then.grad),
                               .schedule = context.at<op::Schedule>(then.schedule),
                               .squares = context.at<float>(then.squares),
                               .weight_decay = then.decayed.size() > 0 ? then.weight_decay : 0,
                               .accumulate = static_cast<bool>(matmul.addend),
                               .counted = then.counted.size() > 0,
                               .store_gradient = store_gradient};
  // With this slow epilogue, a step measured 0.7% faster than with tiles claimed from a queue.
  launch_matmul<true, false>(matmul, epilogue, context, kStaticSchedule);
}

}  // namespace parorch::cuda::hopper
