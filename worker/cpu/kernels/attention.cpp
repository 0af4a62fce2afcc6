// Attention in blocks of scores that stay in the cache, with the softmax kept as a running maximum
// and sum, so that no seq × seq matrix exists.
#include <array>
#include <cmath>
#include <limits>

#include "worker/cpu/kernels/blas.hpp"
#include "worker/cpu/kernels/host.hpp"
#include "worker/cpu/kernels/vectors.hpp"

namespace parorch::cpu {
namespace {

constexpr std::int64_t kQueries = 64;
constexpr std::int64_t kKeys = 256;
using Block = std::array<float, kQueries * kKeys>;
using PerQuery = std::array<float, kQueries>;

struct Inputs {
  const float* queries;
  const float* keys;  ///< And the values.
};

/// Where one query head of one sample lies among the queries, the keys, the results and log_sums,
/// and their gradients.
struct Head {
  template <class Pass>
  Head(const Pass& pass, const Host& host, std::int64_t sample, std::int64_t head)
      : shape(pass.shape),
        records(pass.records),
        positions(advanced(host.ids(records.positions), sample * shape.seq)),
        dim(shape.head_dim),
        value_dim(shape.value_size()),
        stride(shape.qkv_columns()),
        key_stride(shape.key_stride()),
        out_stride(shape.out_columns()),
        scale(shape.score_scale()),
        cap(shape.soft_cap),
        query(sample * shape.seq * stride + head * dim),
        key(sample * shape.seq * key_stride + head / (shape.heads / shape.kv_heads) * dim),
        value(sample * shape.seq * key_stride + shape.key_columns() +
              head / (shape.heads / shape.kv_heads) * value_dim),
        out(sample * shape.seq * out_stride + head * value_dim),
        log_sums((sample * shape.heads + head) * shape.seq) {}

  const op::AttentionShape& shape;
  const op::PackedRecords& records;
  const std::int32_t* positions;  ///< Null unless records are kept apart.
  std::int64_t dim, value_dim, stride, key_stride, out_stride;
  float scale, cap;
  std::int64_t query, key, value, out, log_sums;

  /// scores[queries, keys] = scale · q · kᵀ, capped but not yet masked.
  void score(const Inputs& in, Range queries, Range keys, Block& scores) const {
    gemm(queries.size(), keys.size(), dim, scale,
         {in.queries + query + queries.begin * stride, stride},
         {in.keys + key + keys.begin * key_stride, key_stride, true}, 0, scores.data(), kKeys);
    for (std::int64_t i = 0; i < queries.size(); ++i)
      soft_cap(&scores[i * kKeys], cap, keys.size());
  }

  [[nodiscard]] int first_key(int at) const {
    return positions == nullptr ? shape.first_key(at) : records.first_key(shape, at, positions[at]);
  }

  /// The keys that any of the queries sees, from where their first block starts. Never none.
  [[nodiscard]] Range keys_of(Range queries) const {
    const int first = std::min(first_key(static_cast<int>(queries.begin)), shape.seq - 1);
    return {first / kQueries * kQueries, shape.end_key(static_cast<int>(queries.end) - 1)};
  }

  /// Zeroes what a query does not see in its row of a block, and returns what is left.
  Range mask(float* row, std::int64_t position, Range keys) const {
    const auto at = static_cast<int>(position);
    const Range seen = Range{first_key(at), shape.end_key(at)}.within(keys);
    std::fill(row, row + seen.begin, 0.F);
    std::fill(row + seen.end, row + keys.size(), 0.F);
    return seen;
  }
};

void attend(const Head& head, Range queries, const Inputs& in, float* out, float* log_sums) {
  alignas(64) Block scores;
  PerQuery largest;
  PerQuery sums{};
  largest.fill(-std::numeric_limits<float>::infinity());
  float* rows = out + head.out + queries.begin * head.out_stride;
  const auto [start, end] = head.keys_of(queries);
  for (std::int64_t first = start; first < end; first += kKeys) {
    const Range keys{first, std::min(first + kKeys, end)};
    head.score(in, queries, keys, scores);
    for (std::int64_t i = 0; i < queries.size(); ++i) {
      float* row = &scores[i * kKeys];
      const Range seen = head.mask(row, queries.begin + i, keys);
      if (seen.size() == 0) continue;
      const float top = std::max(largest[i], maximum(row + seen.begin, seen.size()));
      const float kept = exponential(largest[i] - top);
      sums[i] = sums[i] * kept + exponentiate(row + seen.begin, top, 1, seen.size());
      largest[i] = top;
      if (first > start) multiply(rows + i * head.out_stride, kept, head.value_dim);
    }
    gemm(queries.size(), head.value_dim, keys.size(), 1, {scores.data(), kKeys},
         {in.keys + head.value + first * head.key_stride, head.key_stride}, first > start ? 1 : 0,
         rows, head.out_stride);
  }
  for (std::int64_t i = 0; i < queries.size(); ++i) {
    if (sums[i] != 0) multiply(rows + i * head.out_stride, 1 / sums[i], head.value_dim);
    log_sums[head.log_sums + queries.begin + i] = largest[i] + std::log(sums[i]);
  }
}

/// Turns the gradient of a row of probabilities into that of its scores.
PARORCH_VECTORISED void softmax_backward(const float* probabilities, float expected, float* grad,
                                         std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) grad[i] = probabilities[i] * (grad[i] - expected);
}

struct Backward {
  Inputs in;
  const float* out;
  const float* log_sums;
  const float* grad_out;
  float* grad_queries;
  float* grad_keys;
};

/// Writes the queries' gradient, and adds to that of the keys and values.
void attend_backward(const Head& head, Range queries, const Backward& data) {
  alignas(64) Block probabilities;
  alignas(64) Block grad;
  const std::int64_t count = queries.size();
  const std::int64_t out_at = head.out + queries.begin * head.out_stride;
  const std::int64_t query_at = head.query + queries.begin * head.stride;
  const Matrix grad_out{data.grad_out + out_at, head.out_stride};
  const auto [start, end] = head.keys_of(queries);
  for (std::int64_t first = start; first < end; first += kKeys) {
    const Range keys{first, std::min(first + kKeys, end)};
    const std::int64_t key_at = head.key + first * head.key_stride;
    const std::int64_t value_at = head.value + first * head.key_stride;
    head.score(data.in, queries, keys, probabilities);
    gemm(count, keys.size(), head.value_dim, 1, grad_out,
         {data.in.keys + value_at, head.key_stride, true}, 0, grad.data(), kKeys);
    for (std::int64_t i = 0; i < count; ++i) {
      float* row = &probabilities[i * kKeys];
      const std::int64_t query = queries.begin + i;
      const std::int64_t at = out_at + i * head.out_stride;
      std::array<float, kKeys> capped;
      if (head.cap != 0) std::copy_n(row, keys.size(), capped.begin());
      const Range seen = head.mask(row, query, keys);
      exponentiate(row + seen.begin, data.log_sums[head.log_sums + query], 1, seen.size());
      softmax_backward(row, dot(data.grad_out + at, data.out + at, head.value_dim),
                       &grad[i * kKeys], keys.size());
      soft_cap_backward(capped.data(), head.cap, &grad[i * kKeys], keys.size());
    }
    gemm(keys.size(), head.value_dim, count, 1, {probabilities.data(), kKeys, true}, grad_out, 1,
         data.grad_keys + value_at, head.key_stride);
    gemm(keys.size(), head.dim, count, head.scale, {grad.data(), kKeys, true},
         {data.in.queries + query_at, head.stride}, 1, data.grad_keys + key_at, head.key_stride);
    gemm(count, head.dim, keys.size(), head.scale, {grad.data(), kKeys},
         {data.in.keys + key_at, head.key_stride}, first > start ? 1 : 0,
         data.grad_queries + query_at, head.stride);
  }
}

}  // namespace

void run(const op::Attention& op, const Host& host) {
  const Inputs in{host.floats(op.qkv), host.floats(op.keys())};
  float* out = host.floats(op.out);
  float* log_sums = host.floats(op.log_sums);
  const op::AttentionShape& shape = op.shape;
  const std::int64_t blocks = ceil_div(shape.seq, kQueries);
  host.parallel(blocks * shape.batch * shape.heads, op.qkv.count, [&](std::int64_t task) {
    const Head head(op, host, task / blocks / shape.heads, task / blocks % shape.heads);
    const std::int64_t first = task % blocks * kQueries;
    attend(head, {first, std::min<std::int64_t>(first + kQueries, shape.seq)}, in, out, log_sums);
  });
}

void run(const op::AttentionBackward& op, const Host& host) {
  const Backward data{{host.floats(op.qkv), host.floats(op.keys())},
                      host.floats(op.out),
                      host.floats(op.log_sums),
                      host.floats(op.grad_out),
                      host.floats(op.grad_qkv),
                      host.floats(op.grad_keys())};
  const op::AttentionShape& shape = op.shape;
  // One thread takes all the queries of a key-value head, since they add to the same gradient.
  host.parallel(std::int64_t{shape.batch} * shape.kv_heads, op.qkv.count, [&](std::int64_t task) {
    const Range heads = share(shape.heads, task % shape.kv_heads, shape.kv_heads);
    for (std::int64_t h = heads.begin; h < heads.end; ++h) {
      const Head head(op, host, task / shape.kv_heads, h);
      for (std::int64_t t = 0; h == heads.begin && t < shape.seq; ++t) {
        std::fill_n(data.grad_keys + head.key + t * head.key_stride, head.dim, 0.F);
        std::fill_n(data.grad_keys + head.value + t * head.key_stride, head.value_dim, 0.F);
      }
      for (std::int64_t first = 0; first < shape.seq; first += kQueries) {
        attend_backward(head, {first, std::min<std::int64_t>(first + kQueries, shape.seq)}, data);
      }
    }
  });
}

void run(const op::AttentionMerge& op, const Host& host) {
  const float* part = host.floats(op.part);
  const float* part_log_sums = host.floats(op.part_log_sums);
  float* out = host.floats(op.out);
  float* log_sums = host.floats(op.log_sums);
  const int dim = op.shape.value_size();
  host.parallel(op.part_log_sums.count, op.out.count, [&](std::int64_t i) {
    float& log_sum = log_sums[op.log_sum_of(i)];
    const float added = part_log_sums[op.shape.log_sum_of(i)];
    const float both = op::log_add(log_sum, added);
    const float kept = std::exp(log_sum - both);
    const float share = std::exp(added - both);
    for (std::int64_t at = i * dim; at < (i + 1) * dim; ++at)
      out[at] = kept * out[at] + share * part[at];
    log_sum = both;
  });
}

void run(const op::AttentionSinks& op, const Host& host) {
  const float* sinks = host.floats(op.sinks);
  float* out = host.floats(op.out);
  float* log_sums = host.floats(op.log_sums);
  const op::AttentionShape& shape = op.shape;
  host.parallel(op.log_sums.count, op.out.count, [&](std::int64_t i) {
    float& log_sum = log_sums[shape.log_sum_of(i)];
    const float with_sink = op::log_add(log_sum, sinks[i % shape.heads]);
    multiply(out + i * shape.value_size(), std::exp(log_sum - with_sink), shape.value_size());
    log_sum = with_sink;
  });
}

void run(const op::AttentionSinksBackward& op, const Host& host) {
  const float* sinks = host.floats(op.sinks);
  const float* out = host.floats(op.out);
  const float* grad_out = host.floats(op.grad_out);
  const float* log_sums = host.floats(op.log_sums);
  float* terms = host.floats(op.terms);
  const op::AttentionShape& shape = op.shape;
  const int dim = shape.value_size();
  host.parallel(op.terms.count, op.out.count, [&](std::int64_t i) {
    terms[i] = -std::exp(sinks[i % shape.heads] - log_sums[shape.log_sum_of(i)]) *
               dot(out + i * dim, grad_out + i * dim, dim);
  });
}

}  // namespace parorch::cpu
