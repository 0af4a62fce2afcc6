#include "worker/cuda/hopper/matmuls.hpp"
#include "worker/cuda/hopper/pipeline.cuh"
#include "worker/cuda/kernels/activation.cuh"
#include "worker/cuda/kernels/adamw.cuh"

namespace parorch::cuda::hopper {
namespace {

__device__ int lane() { return static_cast<int>(threadIdx.x % kWarp); }

struct Problem {
  CUtensorMap a, b;
  int m, n, k;

  /// Tiles go down bands of eight columns, so that those in progress share their operands in the L2
  /// cache.
  template <class Visit>
  __device__ void for_each_tile(Visit visit) const {
    constexpr int kBand = 8;
    const int down = m / (kCluster * kTileRows);
    const int across = n / kTileColumns;
    int turn = 0;
    for (int i = blockIdx.x / kCluster; i < down * across; i += gridDim.x / kCluster) {
      const int band = i / (down * kBand) * kBand;
      const int width = min(kBand, across - band);
      const int within = i - band * down;
      const int row =
          static_cast<int>(within / width * kCluster + blockIdx.x % kCluster) * kTileRows;
      __builtin_assume(k > 0);
      visit(turn++, Tile{{0, row, kTileRows, {row, 0}, {0, 0}, k},
                         (band + within % width) * kTileColumns,
                         true});
    }
  }
};

/// Asks the L2 cache for kRowsInFlight of the strip's rows, if it has them.
template <class... T>
__device__ void prefetch_rows(const TileSlice& strip, int first, const T*... matrices) {
  if (lane() != 0 || first >= strip.rows) return;
#pragma unroll 1
  for (int r = first; r < first + kRowsInFlight; ++r) {
    (prefetch_to_l2(matrices + strip.index(r, 0), sizeof(T) * kTileColumns), ...);
  }
}

/// The operations keep a partial sum for every 32 rows, so a tile has one more than it has strips.
constexpr int kRowsToASum = op::GeluBackward::kRowsToASum;

/// Calls `write(i, sum)` for the strip's partial sum, numbered down the matrix, and for the spare.
template <class Sum, class Write>
__device__ void write_sum(const TileSlice& strip, const Sum& sum, Write write) {
  const int first = strip.row / kTileRows * (kTileRows / kRowsToASum);
  write(first + strip.number, sum);
  if (strip.number == 0) write(first + kStrips, Sum{});
}

struct GeluEpilogue {
  const Bf16* bias;
  Bf16 *out, *activated;

  __device__ void prefetch(const TileSlice& /*strip*/) const {}

  __device__ void finish(const TileSlice& strip) const {
    const int c = lane() * kWide;
    const Floats<kWide> own_bias = load<kWide>(bias + strip.column + c);
#pragma unroll 1
    for (int first = 0; first < strip.rows; first += kRowsInFlight) {
      Floats<kWide> values[kRowsInFlight];
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) values[r] = load<kWide>(&strip.values[first + r][c]);
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
        values[r] += own_bias;
        store(out + strip.index(first + r, c), values[r]);
#pragma unroll
        for (int j = 0; j < kWide; ++j) values[r][j] = gelu<Bf16>(values[r][j]);
        store(activated + strip.index(first + r, c), values[r]);
      }
    }
  }
};

struct GeluBackwardEpilogue {
  const Bf16* x;
  Bf16* grad;
  float* partial;

  __device__ void prefetch(const TileSlice& strip) const {
    for (int first = 0; first < strip.rows; first += kRowsInFlight) prefetch_rows(strip, first, x);
  }

  __device__ void finish(const TileSlice& strip) const {
    const int c = lane() * kWide;
    Floats<kWide> sum{};
    Pack<Bf16, kWide> inputs[kRowsInFlight];
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) inputs[r] = load_raw<kWide>(x + strip.index(r, c));
#pragma unroll 1
    for (int first = 0; first < strip.rows; first += kRowsInFlight) {
      Floats<kWide> own[kRowsInFlight];
      Floats<kWide> values[kRowsInFlight];
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
        own[r] = widen(inputs[r]);
        values[r] = load<kWide>(&strip.values[first + r][c]);
        const int next = min(first + kRowsInFlight + r, strip.rows - 1);
        inputs[r] = load_raw<kWide>(x + strip.index(next, c));
      }
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
#pragma unroll
        for (int j = 0; j < kWide; ++j) values[r][j] *= gelu_slope<Bf16>(own[r][j]);
        store(grad + strip.index(first + r, c), values[r]);
        sum += values[r];
      }
    }
    write_sum(strip, sum, [&](int64_t i, const Floats<kWide>& value) {
      store(partial + i * strip.n + strip.column + c, value);
    });
  }
};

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

bool fits(const op::Matmul& matmul, bool transpose_a, bool transpose_b) {
  return matmul.a.type == DType::bf16 && matmul.out.type == DType::bf16 &&
         matmul.transpose_a == transpose_a && matmul.transpose_b == transpose_b &&
         matmul.m % (kCluster * kTileRows) == 0 && matmul.n % kTileColumns == 0 &&
         matmul.k % kBox == 0 &&
         aligned(matmul.a, matmul.b, matmul.out, matmul.bias, matmul.gelu) &&
         device_attribute(cudaDevAttrComputeCapabilityMajor) == 9;
}

template <bool TransposeA, bool TransposeB, class Epilogue>
void launch_matmul(const op::Matmul& op, const Epilogue& epilogue, const LaunchContext& context) {
  const Problem problem{
      TransposeA ? map_of(context.at(op.a), op.k, op.m) : map_of(context.at(op.a), op.m, op.k),
      TransposeB ? map_of(context.at(op.b), op.n, op.k) : map_of(context.at(op.b), op.k, op.n),
      static_cast<int>(op.m), static_cast<int>(op.n), static_cast<int>(op.k)};
  // As few clusters as finish in the same number of rounds, which leaves room for other streams.
  const int64_t pairs = op.m / (kCluster * kTileRows) * (op.n / kTileColumns);
  const int64_t rounds =
      ceil_div(pairs, device_attribute(cudaDevAttrMultiProcessorCount) / kCluster);
  launch_clusters<TransposeA, !TransposeB>(problem, epilogue, blocks_for(pairs, rounds),
                                           context.stream);
}

bool all_or_none(Range range, int64_t count) { return range.size() == 0 || range.size() == count; }

}  // namespace

bool supports(const op::Matmul& with_gelu) {
  return with_gelu.gelu && with_gelu.bias && !with_gelu.addend && fits(with_gelu, false, true);
}

void launch(const op::Matmul& with_gelu, const LaunchContext& context) {
  const GeluEpilogue epilogue{context.at<Bf16>(with_gelu.bias), context.at<Bf16>(with_gelu.out),
                              context.at<Bf16>(with_gelu.gelu)};
  launch_matmul<false, true>(with_gelu, epilogue, context);
}

bool supports(const op::Matmul& matmul, const op::GeluBackward& then) {
  return then.grad == matmul.out && then.columns == matmul.n && !matmul.bias && !matmul.addend &&
         !matmul.gelu && aligned(then.x, then.partial) &&
         then.partial.count * kRowsToASum == matmul.out.count && fits(matmul, false, false);
}

void launch(const op::Matmul& matmul, const op::GeluBackward& then, const LaunchContext& context) {
  const GeluBackwardEpilogue epilogue{context.at<Bf16>(then.x), context.at<Bf16>(then.grad),
                                      context.at<float>(then.partial)};
  launch_matmul<false, false>(matmul, epilogue, context);
}

bool supports(const op::Matmul& matmul, const op::AdamW& then) {
  return then.grad == matmul.out && (!matmul.addend || matmul.addend == matmul.out) &&
         !matmul.bias && !matmul.gelu && then.squares && !then.total_squares &&
         all_or_none(then.decayed, then.grad.count) && all_or_none(then.counted, then.grad.count) &&
         aligned(then.weight, then.remainder, then.mean, then.square) && fits(matmul, true, false);
}

void launch(const op::Matmul& matmul, const op::AdamW& then, bool store_gradient,
            const LaunchContext& context) {
  const AdamWEpilogue epilogue{.state = state_of<Bf16>(then, context),
                               .grad = context.at<Bf16>(then.grad),
                               .schedule = context.at<op::Schedule>(then.schedule),
                               .squares = context.at<float>(then.squares),
                               .weight_decay = then.decayed.size() > 0 ? then.weight_decay : 0,
                               .accumulate = static_cast<bool>(matmul.addend),
                               .counted = then.counted.size() > 0,
                               .store_gradient = store_gradient};
  launch_matmul<true, false>(matmul, epilogue, context);
}

}  // namespace parorch::cuda::hopper
