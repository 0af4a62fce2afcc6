// What the small reference models cannot reach: several blocks of attention, tiles of a matmul,
// and the ends of the exponential's range.
#include "worker/cpu/kernels.hpp"

#include <doctest/doctest.h>

#include <cmath>
#include <vector>

#include "common/base/fp8.hpp"
#include "worker/cpu/kernels/vectors.hpp"

namespace parorch::test {
namespace {

struct Tensors {
  Tensor random(std::int64_t count) {
    std::vector<float>& values = buffers.emplace_back(count);
    for (std::int64_t i = 0; i < count; ++i) values[i] = random_normal(buffers.size() << 32U, i);
    return {static_cast<std::int32_t>(buffers.size() - 1), DType::fp32, 0, count};
  }
  std::vector<float>& operator[](const Tensor& tensor) { return buffers[tensor.buffer]; }
  void execute(const Op& operation, int threads) {
    cpu::execute(
        operation, [&](const Tensor& tensor) { return (*this)[tensor].data() + tensor.offset; },
        threads);
  }
  double distance(const Tensor& found, const std::vector<double>& expected) {
    double sum = 0;
    for (std::int64_t i = 0; i < found.count; ++i) {
      sum += std::pow((*this)[found][i] - expected[i], 2);
    }
    return std::sqrt(sum / static_cast<double>(found.count));
  }

  std::vector<std::vector<float>> buffers;
};

/// Attention and its gradient by their definitions, for one query of one head.
struct PlainAttention {
  void add_query(int sample, int head, int position) {
    const std::int64_t dim = shape.head_dim;
    const std::int64_t first_row = std::int64_t{sample} * shape.seq;
    const std::int64_t query = (first_row + position) * shape.qkv_columns() + head * dim;
    const std::int64_t output = (first_row + position) * shape.out_columns() + head * dim;
    const auto key = [&](int t) {
      return (first_row + t) * shape.qkv_columns() + shape.out_columns() +
             head / (shape.heads / shape.kv_heads) * dim;
    };
    const auto value = [&](int t) { return key(t) + shape.kv_heads * dim; };
    const double scale = 1 / std::sqrt(dim);
    std::vector<double> weights(position + 1);
    std::vector<double> grad_weights(position + 1);
    double sum = 0;
    double mean_grad = 0;
    for (int t = 0; t <= position; ++t) {
      for (int d = 0; d < dim; ++d) {
        weights[t] += scale * qkv[query + d] * qkv[key(t) + d];
        grad_weights[t] += double{grad_out[output + d]} * qkv[value(t) + d];
      }
      weights[t] = std::exp(weights[t]);
      sum += weights[t];
      mean_grad += weights[t] * grad_weights[t];
    }
    for (int t = 0; t <= position; ++t) {
      const double weight = weights[t] / sum;
      const double grad_score = scale * weight * (grad_weights[t] - mean_grad / sum);
      for (int d = 0; d < dim; ++d) {
        out[output + d] += weight * qkv[value(t) + d];
        grad_qkv[value(t) + d] += weight * grad_out[output + d];
        grad_qkv[query + d] += grad_score * qkv[key(t) + d];
        grad_qkv[key(t) + d] += grad_score * qkv[query + d];
      }
    }
  }

  op::AttentionShape shape;
  std::vector<float> qkv, grad_out;
  std::vector<double> out = std::vector<double>(grad_out.size());
  std::vector<double> grad_qkv = std::vector<double>(qkv.size());
};

TEST_CASE("attention over several blocks of keys follows its definition") {
  const op::AttentionShape shape{.batch = 2, .seq = 531, .heads = 4, .kv_heads = 2, .head_dim = 10};
  Tensors all;
  const Tensor qkv = all.random(shape.rows() * shape.qkv_columns());
  const Tensor out = all.random(shape.rows() * shape.out_columns());
  const Tensor log_sums = all.random(shape.rows() * shape.heads);
  const Tensor grad_out = all.random(out.count);
  const Tensor grad_qkv = all.random(qkv.count);
  const Tensor scratch = all.random(out.count + log_sums.count);
  all.execute(op::Attention{qkv, out, log_sums, shape}, 3);
  all.execute(op::AttentionBackward{qkv, out, log_sums, grad_out, grad_qkv, scratch, shape}, 3);

  PlainAttention plain{shape, all[qkv], all[grad_out]};
  for (int row = 0; row < shape.rows(); ++row) {
    for (int h = 0; h < shape.heads; ++h) plain.add_query(row / shape.seq, h, row % shape.seq);
  }
  CHECK(all.distance(out, plain.out) < 1e-6);
  CHECK(all.distance(grad_qkv, plain.grad_qkv) < 1e-6);
}

TEST_CASE("a matmul is the same however its tiles are spread") {
  for (int variant = 0; variant < 4; ++variant) {
    Tensors all;
    op::Matmul op{.m = variant == 0 ? 9 : 201, .n = 331, .k = variant == 0 ? 1500 : 70};
    op.transpose_a = variant >= 2;
    op.transpose_b = variant % 2 == 1;
    op.a = all.random(op.m * op.k);
    op.b = all.random(op.k * op.n);
    op.bias = all.random(op.n);
    op.addend = all.random(op.m * op.n);
    std::vector<double> expected(op.addend.count);
    for (std::int64_t at = 0; at < op.addend.count; ++at) {
      const std::int64_t row = at / op.n;
      const std::int64_t column = at % op.n;
      expected[at] = double{all[op.addend][at]} + all[op.bias][column];
      for (std::int64_t i = 0; i < op.k; ++i) {
        expected[at] += double{all[op.a][op.transpose_a ? i * op.m + row : row * op.k + i]} *
                        all[op.b][op.transpose_b ? column * op.k + i : i * op.n + column];
      }
    }
    for (const int threads : {1, 2, 6, 23}) {
      op.out = all.random(op.addend.count);
      all.execute(op, threads);
      CHECK(all.distance(op.out, expected) < 1e-4);
    }
  }
}

TEST_CASE("the exponential is accurate, and tame at its ends") {
  double worst = 0;
  for (int i = -8700; i <= 8800; ++i) {
    const float x = static_cast<float>(i) / 100;
    worst = std::max(worst, std::abs(cpu::exponential(x) / std::exp(double{x}) - 1));
  }
  CHECK(worst < 2e-7);
  CHECK(cpu::exponential(-INFINITY) == 0);
  CHECK(std::isfinite(cpu::exponential(1e30F)));
  CHECK(std::isnan(cpu::exponential(NAN)));
}

TEST_CASE("fp8 has the standard's values, rounds ties to even, and saturates") {
  CHECK(from_fp8(DType::e4m3, 0x7e) == 448);
  CHECK(from_fp8(DType::e4m3, 0x01) == 0x1p-9F);
  CHECK(from_fp8(DType::e5m2, 0xfb) == -57344);
  CHECK(from_fp8(DType::e5m2, 0x01) == 0x1p-16F);
  for (const DType type : {DType::e4m3, DType::e5m2}) {
    const std::uint8_t largest = to_fp8(type, 1e9F);
    CHECK(from_fp8(type, largest) == largest_fp8(type));
    for (std::uint8_t code = 0; code < largest; ++code) {
      const float value = from_fp8(type, code);
      REQUIRE(to_fp8(type, value) == code);
      REQUIRE(to_fp8(type, (value + from_fp8(type, code + 1)) / 2) == code + code % 2);
    }
    CHECK(std::isnan(fp8_scale(type, INFINITY)));
    for (const float amax : {1e-12F, 0.999F, 1.F, 3e38F})
      CHECK(1.75F * (amax * fp8_scale(type, amax)) <= largest_fp8(type));
  }
}

}  // namespace
}  // namespace parorch::test
