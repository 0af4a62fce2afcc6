// Rotary positions, and the norm of queries and keys.
#include <array>
#include <cmath>

#include "worker/cpu/kernels/host.hpp"
#include "worker/cpu/kernels/vectors.hpp"

namespace parorch::cpu {
namespace {

PARORCH_VECTORISED void turn(const float* angles, float direction, float* x, std::int64_t pairs) {
#pragma omp simd
  for (std::int64_t i = 0; i < pairs; ++i) {
    const float cosine = angles[2 * i];
    const float sine = direction * angles[2 * i + 1];
    const float low = x[i];
    const float high = x[i + pairs];
    x[i] = low * cosine - high * sine;
    x[i + pairs] = high * cosine + low * sine;
  }
}

/// One query or key of one token.
struct NormedHead {
  float* values;  ///< In qkv, or in its gradient.
  float* input;
  const float* weight;
  std::int64_t row;
  std::int64_t slot;  ///< In sums[rows, 2].
  float normed;       ///< How many elements the norm is over.
};

/// Calls `visit(head)` for each query and key, a token's in order.
template <class Visit>
void for_each_head(const op::AttentionShape& shape, const op::QueryKeyScaling& norm,
                   const Tensor& qkv, const Tensor& input, const Host& host, Visit visit) {
  float* all_values = host.floats(qkv);
  float* all_inputs = host.floats(input);
  const std::array weights = {host.floats(norm.query_weight), host.floats(norm.key_weight)};
  const std::int64_t columns = shape.query_columns() + shape.key_columns();
  host.parallel(shape.rows(), qkv.count, [&](std::int64_t r) {
    for (std::int64_t at = 0; at < columns; at += shape.head_dim) {
      const int side = at < shape.query_columns() ? 0 : 1;
      const std::int64_t count = (side == 0 ? norm.query_weight : norm.key_weight).count;
      visit(NormedHead{all_values + r * shape.qkv_columns() + at,
                       advanced(all_inputs, r * columns + at),
                       weights.at(side) + (at - side * shape.query_columns()) % count, r,
                       2 * r + side, static_cast<float>(norm.sums ? count * norm.ranks : count)});
    }
  });
}

float reciprocal_rms(const NormedHead& head, const float* sums, int dim, float eps) {
  const float squares = sums != nullptr ? sums[head.slot] : dot(head.input, head.input, dim);
  return 1 / std::sqrt(squares / head.normed + eps);
}

float weighted_product(const NormedHead& head, float weight_offset, int dim) {
  float sum = 0;
  for (int i = 0; i < dim; ++i)
    sum += head.values[i] * head.input[i] * (head.weight[i] + weight_offset);
  return sum;
}

}  // namespace

void run(const op::Rotary& op, const Host& host) {
  const float* angles = host.floats(op.angles);
  float* qkv = host.floats(op.qkv);
  const op::AttentionShape& shape = op.shape;
  const std::int64_t pairs = op.pairs();
  host.parallel(shape.rows(), op.qkv.count, [&](std::int64_t r) {
    for (std::int64_t h = 0; h < shape.heads + shape.kv_heads; ++h) {
      turn(angles + r % shape.seq * 2 * pairs, op.inverse ? -1 : 1,
           qkv + r * shape.qkv_columns() + h * shape.head_dim, pairs);
    }
  });
}

void run(const op::QueryKeyNorm& op, const Host& host) {
  const float* angles = host.floats(op.angles);
  const float* sums = host.floats(op.norm.sums);
  const int dim = op.shape.head_dim;
  for_each_head(op.shape, op.norm, op.qkv, op.input, host, [&](const NormedHead& head) {
    std::copy_n(head.values, dim, head.input);
    const float scale = reciprocal_rms(head, sums, dim, op.norm.eps);
    for (int i = 0; i < dim; ++i)
      head.values[i] *= scale * (head.weight[i] + op.norm.weight_offset);
    if (op.angles) turn(angles + head.row % op.shape.seq * dim, 1, head.values, dim / 2);
  });
}

void run(const op::QueryKeyNormBackward& op, const Host& host) {
  const float* angles = host.floats(op.angles);
  const float* sums = host.floats(op.norm.sums);
  const float* products = host.floats(op.products);
  const int dim = op.shape.head_dim;
  const float offset = op.norm.weight_offset;
  for_each_head(op.shape, op.norm, op.grad_qkv, op.input, host, [&](const NormedHead& head) {
    if (op.angles) turn(angles + head.row % op.shape.seq * dim, -1, head.values, dim / 2);
    const float scale = reciprocal_rms(head, sums, dim, op.norm.eps);
    const float product = op.products ? products[head.slot] : weighted_product(head, offset, dim);
    for (int i = 0; i < dim; ++i) {
      const float grad = head.values[i];
      const float normalised = head.input[i] * scale;
      head.values[i] =
          scale * (grad * (head.weight[i] + offset) - normalised * scale * product / head.normed);
      head.input[i] = grad * normalised;
    }
  });
}

void run(const op::LatentQkv& op, const Host& host) {
  const op::AttentionShape& shape = op.shape;
  const std::int64_t plain = shape.head_dim - op.rope_dim;
  const std::int64_t values = shape.value_size();
  const std::int64_t latent_columns = op.latent.count / shape.rows();
  const auto copy = [&](float* source, float* packed, std::int64_t count) {
    std::copy_n(op.backward ? packed : source, count, op.backward ? source : packed);
  };
  host.parallel(shape.rows(), op.qkv.count, [&](std::int64_t r) {
    const float* angles = host.floats(op.angles) + r % shape.seq * op.rope_dim;
    // In qkv a rotated part has its halves apart, whatever it had before. Backwards, this adds.
    const auto rotate = [&](float* source, float* packed) {
      const std::int64_t pairs = op.rope_dim / 2;
      for (std::int64_t i = 0; i < pairs; ++i) {
        float& low = source[op.interleaved ? 2 * i : i];
        float& high = source[op.interleaved ? 2 * i + 1 : i + pairs];
        const float cosine = angles[2 * i];
        const float sine = angles[2 * i + 1];
        if (op.backward) {
          low += packed[i] * cosine + packed[i + pairs] * sine;
          high += packed[i + pairs] * cosine - packed[i] * sine;
        } else {
          packed[i] = low * cosine - high * sine;
          packed[i + pairs] = high * cosine + low * sine;
        }
      }
    };
    float* row = host.floats(op.qkv) + r * shape.qkv_columns();
    float* shared_key = host.floats(op.latent) + (r + 1) * latent_columns - op.rope_dim;
    if (op.backward) std::fill_n(shared_key, op.rope_dim, 0.F);
    for (std::int64_t h = 0; h < shape.heads; ++h) {
      float* query = host.floats(op.queries) + (r * shape.heads + h) * shape.head_dim;
      float* key_value = host.floats(op.key_values) + (r * shape.heads + h) * (plain + values);
      float* packed_query = row + h * shape.head_dim;
      float* packed_key = packed_query + shape.query_columns();
      if (op.backward) std::fill_n(query + plain, op.rope_dim, 0.F);
      copy(query, packed_query, plain);
      rotate(query + plain, packed_query + plain);
      copy(key_value, packed_key, plain);
      rotate(shared_key, packed_key + plain);
      copy(key_value + plain, row + shape.first_value() + h * values, values);
    }
  });
}

void run(const op::QueryKeySums& op, const Host& host) {
  float* out = host.floats(op.out);
  std::fill_n(out, op.out.count, 0.F);
  const int dim = op.shape.head_dim;
  for_each_head(op.shape, op.norm, op.qkv, op.input, host, [&](const NormedHead& head) {
    out[head.slot] += op.input ? weighted_product(head, op.norm.weight_offset, dim)
                               : dot(head.values, head.values, dim);
  });
}

}  // namespace parorch::cpu
