#include "worker/cpu/kernels/blas.hpp"
#include "worker/cpu/kernels/host.hpp"
#include "worker/cpu/kernels/vectors.hpp"

namespace parorch::cpu {
namespace {

/// Tiles start on whole cache lines and whole vectors.
constexpr std::int64_t kTileStep = 16;

struct Grid {
  std::int64_t down = 1;
  std::int64_t across = 1;
};

/// One tile a thread. Each repacks its rows of a and its columns of b, so the squarest tile wins.
Grid choose_grid(const op::Matmul& op, int threads) {
  constexpr std::int64_t kWorthSplitting = 1 << 22;  // Multiply-adds.
  Grid best;
  if (op.m * op.n * op.k < kWorthSplitting) return best;
  const auto edges = [&](Grid grid) { return op.m / grid.down + op.n / grid.across; };
  for (int down = 1; down <= threads; ++down) {
    const Grid grid{down, threads / down};
    if (threads % down == 0 && edges(grid) < edges(best)) best = grid;
  }
  return best;
}

Range tile_range(std::int64_t count, std::int64_t index, std::int64_t parts) {
  const Range steps = share(ceil_div(count, kTileStep), index, parts);
  return {steps.begin * kTileStep, std::min(count, steps.end * kTileStep)};
}

}  // namespace

void run(const op::Matmul& op, const Host& host) {
  if (is_fp8(op.a.type)) return run_in_fp8(op, host);
  const float* a = host.floats(op.a);
  const float* b = host.floats(op.b);
  const float* bias = host.floats(op.bias);
  const float* addend = host.floats(op.addend);
  float* out = host.floats(op.out);
  float* activated = host.floats(op.gelu);
  const bool preset = bias != nullptr || addend != nullptr;
  const Grid grid = choose_grid(op, host.threads);

  host.parallel(grid.down * grid.across, op.m * op.n * op.k, [&](std::int64_t tile) {
    const Range rows = tile_range(op.m, tile / grid.across, grid.down);
    const Range columns = tile_range(op.n, tile % grid.across, grid.across);
    if (rows.size() <= 0 || columns.size() <= 0) return;
    const auto at = [&](std::int64_t row) { return row * op.n + columns.begin; };
    for (std::int64_t r = rows.begin; preset && r < rows.end; ++r) {
      add(advanced(addend, at(r)), advanced(bias, columns.begin), out + at(r), columns.size());
    }
    gemm(rows.size(), columns.size(), op.k, 1,
         op.transpose_a ? Matrix{a + rows.begin, op.m, true} : Matrix{a + rows.begin * op.k, op.k},
         op.transpose_b ? Matrix{b + columns.begin * op.k, op.k, true}
                        : Matrix{b + columns.begin, op.n},
         preset ? 1 : 0, out + at(rows.begin), op.n);
    for (std::int64_t r = rows.begin; activated != nullptr && r < rows.end; ++r) {
      gelu(out + at(r), activated + at(r), columns.size());
    }
  });
}

}  // namespace parorch::cpu
