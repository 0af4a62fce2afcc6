#include <numeric>

#include "worker/cpu/kernels/host.hpp"
#include "worker/cpu/kernels/vectors.hpp"

namespace parorch::cpu {
namespace {

constexpr std::int64_t kChunk = 8192;

}  // namespace

void run(const op::Add& op, const Host& host) {
  const float* a = host.floats(op.a);
  const float* b = host.floats(op.b);
  const float* bias = host.floats(op.bias);
  float* out = host.floats(op.out);
  host.in_chunks(op.out.count, op.bias ? op.bias.count : kChunk, op.out.count, [&](Range row) {
    if (op.scale == 1) {
      add(a + row.begin, advanced(b, row.begin), out + row.begin, row.size());
      add(out + row.begin, bias, out + row.begin, row.size());
      return;
    }
    for (std::int64_t i = row.begin; i < row.end; ++i)
      out[i] = op.scale * (a[i] + (op.bias ? bias[i - row.begin] : 0)) + (op.b ? b[i] : 0);
  });
}

void run(const op::CopyMatrix& op, const Host& host) {
  const float* from = host.floats(op.from);
  float* to = host.floats(op.to);
  host.parallel(op.rows, op.rows * op.columns, [&](std::int64_t r) {
    const float* source = from + r * op.from_stride;
    float* target = to + r * op.to_stride;
    if (op.scale == 1 && !op.accumulate) return add(source, nullptr, target, op.columns);
    for (std::int64_t i = 0; i < op.columns; ++i)
      target[i] = op.scale * source[i] + (op.accumulate ? target[i] : 0);
  });
}

void run(const op::Zero& op, const Host& host) {
  float* out = host.floats(op.out);
  host.in_chunks(op.out.count, kChunk, op.out.count,
                 [&](Range chunk) { std::fill_n(out + chunk.begin, chunk.size(), 0.F); });
}

void run(const op::ColumnSum& op, const Host& host) {
  constexpr std::int64_t kStrip = 256;
  const float* x = host.floats(op.x);
  float* out = host.floats(op.out);
  host.in_chunks(op.out.count, kStrip, op.x.count, [&](Range strip) {
    float* sums = out + strip.begin;
    if (!op.accumulate) std::fill_n(sums, strip.size(), 0.F);
    for (std::int64_t at = strip.begin; at < op.x.count; at += op.out.count) {
      add(sums, x + at, sums, strip.size());
    }
  });
}

void run(const op::Sum& op, const Host& host) {
  const float* x = host.floats(op.x);
  *host.floats(op.out) = static_cast<float>(op.scale * std::accumulate(x, x + op.x.count, 0.0));
}

}  // namespace parorch::cpu
