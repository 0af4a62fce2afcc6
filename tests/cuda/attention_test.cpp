// Attention, and what comes just before it, against their CPU twins.
#include <doctest/doctest.h>

#include "common/train/layers/rotary.hpp"
#include "tests/cuda/twin.hpp"
#include "worker/cuda/attention_kernels.hpp"

namespace parorch::test {
namespace {

void write_qk_norm(Case& c, const op::AttentionShape& shape, bool per_head) {
  const Tensor qkv = c.checked(c.input(shape.rows() * shape.qkv_columns(), 2));
  const Tensor grad = c.checked(c.input(qkv.count), loose(c));
  const Tensor input = c.checked(c.scratch(shape.rows() * (shape.first_value())), loose(c));
  const Tensor angles =
      per_head ? c.constant(rotary_angles({}, shape.head_dim, {shape.seq})) : Tensor{};
  op::QueryKeyScaling norm{c.input(per_head ? shape.head_dim : shape.query_columns(), 0.2F),
                           c.input(per_head ? shape.head_dim : shape.key_columns(), 0.2F),
                           {},
                           1e-6F,
                           1,
                           2};
  const auto sums = [&](const Tensor& of, const Tensor& times) {
    if (per_head) return Tensor{};
    const Tensor out = c.output_fp32(2 * shape.rows());
    c.emit(op::QueryKeySums{of, times, out, shape, norm});
    return out;
  };
  norm.sums = sums(qkv, {});
  c.emit(op::QueryKeyNorm{angles, qkv, input, shape, norm});
  c.emit(op::QueryKeyNormBackward{angles, sums(grad, input), grad, input, shape, norm});
}

TEST_CASE("the norm of queries and keys, over each head and over all") {
  check_twins([](Case& c) {
    for (const op::AttentionShape shape : {op::AttentionShape{2, 150, 32, 8, 128},
                                           {1, 33, 4, 1, 256},
                                           {2, 9, 4, 2, 16},
                                           {3, 7, 3, 1, 10}}) {
      for (const bool per_head : {true, false}) write_qk_norm(c, shape, per_head);
    }
  });
}

TEST_CASE("rotary embedding") {
  check_twins([](Case& c) {
    for (const op::AttentionShape shape :
         {op::AttentionShape{2, 300, 32, 8, 64}, {3, 7, 3, 1, 10}}) {
      for (const bool inverse : {false, true}) {
        const RotarySpec rotary{.unrotated = inverse ? shape.head_dim / 4 * 2 : 0};
        const Tensor angles = c.constant(rotary_angles(rotary, shape.head_dim, {shape.seq}));
        c.emit(op::Rotary{angles, c.checked(c.input(shape.rows() * shape.qkv_columns())), shape,
                          inverse});
      }
    }
  });
}

std::string check_attention(const op::AttentionShape& shape, bool on_hopper = false) {
  INFO(shape.seq, " tokens, ", shape.heads, " heads of ", shape.head_dim, ", window ",
       shape.window);
  return check_twins(
      [&](Case& c) {
        // cuDNN rounds the probabilities to bf16 before it sums over them.
        const double tolerance = 3 * loose(c);
        const Tensor qkv = c.input(shape.rows() * shape.qkv_columns());
        const Tensor out = c.checked(c.scratch(shape.rows() * shape.out_columns()), loose(c));
        const Tensor log_sums = c.output_fp32(shape.rows() * shape.heads);
        c.emit(op::Attention{qkv, out, log_sums, shape});
        c.emit(op::AttentionBackward{
            qkv, out, log_sums, c.input(out.count), c.checked(c.scratch(qkv.count), tolerance),
            c.scratch_fp32((on_hopper ? 3 : 1) * out.count + log_sums.count), shape});
      },
      !on_hopper);
}

TEST_CASE("the backward pass for grouped queries, on Hopper's kernel") {
  for (const op::AttentionShape shape : {op::AttentionShape{2, 640, 8, 2, 128},
                                         {3, 896, 6, 2, 64, 0, 0.2F},
                                         {1, 128, 2, 1, 128},
                                         {1, 128, 2, 1, 64},
                                         {16, 256, 32, 8, 64}})
    check_attention(shape, true);
}

TEST_CASE("attention at the presets' shapes, on cuDNN in bf16") {
  for (const op::AttentionShape shape : {op::AttentionShape{2, 512, 12, 12, 64},
                                         {1, 512, 4, 4, 128},
                                         {1, 256, 8, 8, 80},
                                         {2, 333, 8, 2, 64},
                                         {3, 32, 8, 8, 8},
                                         {2, 192, 4, 4, 128},
                                         {2, 640, 4, 2, 128, 200, 0.05F},
                                         {1, 333, 4, 4, 96, 10}}) {
    const std::string ran = check_attention(shape);
    if (ran.empty()) return;
    CHECK(ran == (cuda::cudnn_version() ? "cudnn" : "flash"));
  }
}

TEST_CASE("attention at odd head sizes") {
  for (const op::AttentionShape shape : {op::AttentionShape{3, 45, 6, 2, 10},
                                         {2, 33, 4, 4, 12, 0, 0, 0, 8},
                                         {1, 70, 2, 1, 250, 9, 0.1F, 2}}) {
    const std::string ran = check_attention(shape);
    if (ran.empty()) return;
    CHECK(ran == "builtin");
  }
}

TEST_CASE("our own fused attention, with windows, soft caps and heads of 256") {
  setenv(cuda::AttentionKernels::kSwitch, "0", 1);
  for (const op::AttentionShape shape : {op::AttentionShape{2, 512, 4, 4, 64},
                                         {1, 333, 6, 2, 128},
                                         {2, 300, 4, 2, 256},
                                         {3, 5, 2, 1, 8},
                                         {1, 700, 4, 1, 256, 130, 0.0625F, 2},
                                         {2, 450, 4, 2, 128, 64, 0.1F, 50},
                                         {1, 290, 2, 2, 96, 1},
                                         {1, 200, 2, 2, 192, 0, 0, 0, 128},
                                         {2, 257, 2, 1, 40, 200, 0, 1.5F}}) {
    const std::string ran = check_attention(shape);
    if (ran.empty()) break;
    CHECK(ran == "flash");
  }
  unsetenv(cuda::AttentionKernels::kSwitch);
}

TEST_CASE("attention over earlier keys, and its merge, on each kernel") {
  for (const char* cudnn : {"1", "0"}) {
    setenv(cuda::AttentionKernels::kSwitch, cudnn, 1);
    for (op::AttentionShape shape : {op::AttentionShape{1, 512, 8, 2, 128},
                                     {1, 333, 4, 4, 64},
                                     {1, 255, 4, 2, 128, 256},
                                     {1, 384, 4, 1, 64, 500},
                                     {1, 1, 2, 2, 16, 2},
                                     {1, 200, 2, 2, 192, 0, 0, 0, 128},
                                     {1, 300, 4, 2, 256, 420, 0.0625F, 2},
                                     {1, 45, 6, 2, 10, 60}}) {
      shape.earlier_keys = true;
      INFO("cuDNN ", cudnn, ", ", shape.seq, " tokens, heads of ", shape.head_dim, ", window ",
           shape.window);
      const std::string ran = check_twins([&](Case& c) {
        const Tensor qkv = c.input(shape.rows() * shape.qkv_columns());
        const Tensor key_values = c.input(shape.rows() * shape.key_value_columns());
        const Tensor out = c.checked(c.scratch(shape.rows() * shape.out_columns()), loose(c));
        const Tensor log_sums = c.output_fp32(shape.rows() * shape.heads);
        c.emit(op::Attention{qkv, out, log_sums, shape, key_values});
        const Tensor grad_qkv = c.scratch(qkv.count);
        c.emit(op::AttentionBackward{qkv, out, log_sums, c.input(out.count), grad_qkv,
                                     c.scratch_fp32(out.count + log_sums.count), shape, key_values,
                                     c.checked(c.scratch(key_values.count), 3 * loose(c))});
        // Only the queries' columns are written. A lone key leaves them nothing but rounding.
        const std::int64_t columns = shape.query_columns();
        if (shape.seq > 1) {
          c.emit(op::CopyMatrix{grad_qkv,
                                c.checked(c.scratch(shape.rows() * columns), 3 * loose(c)),
                                shape.rows(), columns, shape.qkv_columns(), columns});
        }
        c.emit(op::AttentionMerge{
            out, log_sums, c.checked(c.input_fp32(out.count, 1), loose(c)),
            c.checked(c.input_fp32(log_sums.count + shape.heads, 4), loose(c)), shape});
      });
      if (shape.head_dim == 128 && shape.window == 0 && !ran.empty())
        CHECK(ran == (cuda::cudnn_version() && *cudnn == '1' ? "cudnn" : "flash"));
    }
  }
  unsetenv(cuda::AttentionKernels::kSwitch);
}

/// Of records of up to 300 tokens. With earlier keys, each sample starts within one.
std::vector<std::int32_t> packed_positions(const op::AttentionShape& shape) {
  std::vector<std::int32_t> positions(shape.rows());
  for (std::int64_t i = 0, left = 0; i < shape.rows(); ++i, --left) {
    const bool first = i % shape.seq == 0;
    if (first || left == 0) {
      left = static_cast<std::int64_t>(1 + random_bits(3, i) % 300);
      positions[i] = first && shape.earlier_keys ? shape.seq / 2 : 0;
    } else {
      positions[i] = positions[i - 1] + 1;
    }
  }
  return positions;
}

TEST_CASE("attention keeps packed records apart") {
  for (op::AttentionShape shape : {op::AttentionShape{2, 640, 4, 2, 128},
                                   {2, 333, 2, 2, 64, 50},
                                   {1, 450, 2, 1, 256, 0, 0.0625F, 2},
                                   {3, 345, 2, 1, 10}}) {
    for (const bool earlier : {false, true}) {
      shape.earlier_keys = earlier;
      if (earlier && shape.window > 0) continue;
      INFO(shape.seq, " tokens, earlier keys ", earlier);
      check_twins([&](Case& c) {
        const op::PackedRecords records{c.ids(packed_positions(shape)), earlier ? 7 : 0};
        const auto result = [&](std::int64_t count) {
          return c.checked(c.input(count), (earlier ? 8 : 4) * loose(c));
        };
        const Tensor qkv = c.input(shape.rows() * shape.qkv_columns());
        const Tensor keys = earlier ? c.input(shape.rows() * shape.key_value_columns()) : Tensor{};
        const Tensor out = result(shape.rows() * shape.out_columns());
        const Tensor log_sums = c.output_fp32(shape.rows() * shape.heads);
        c.emit(op::Attention{qkv, out, log_sums, shape, keys, records});
        const Tensor grad_out = c.input(out.count);
        const Tensor grad_qkv = result(qkv.count);
        c.emit(op::AttentionBackward{qkv, out, log_sums, grad_out, grad_qkv,
                                     c.scratch_fp32(out.count + log_sums.count), shape, keys,
                                     earlier ? result(keys.count) : Tensor{}, records});
      });
    }
  }
}

TEST_CASE("heads of 256, and latent attention's, have fused attention on any card") {
  for (const op::AttentionShape shape : {op::AttentionShape{2, 384, 4, 2, 256},
                                         {2, 384, 4, 2, 256, 100},
                                         {2, 384, 4, 4, 192, 0, 0, 0, 128}}) {
    const std::string ran = check_attention(shape);
    if (ran.empty()) return;
    CHECK(ran != "builtin");
  }
}

TEST_CASE("latent attention's layout, and attention sinks") {
  check_twins([](Case& c) {
    for (const op::AttentionShape shape :
         {op::AttentionShape{2, 40, 16, 16, 192, 0, 0, 0, 128}, {3, 7, 3, 3, 12, 0, 0, 0, 5}}) {
      const int rope_dim = shape.head_dim / 3;
      const Tensor angles = c.constant(rotary_angles({}, rope_dim, {shape.seq}));
      const auto rows_of = [&](std::int64_t columns) {
        return c.checked(c.input(shape.rows() * columns));
      };
      for (const int kind : {0, 1, 2, 3}) {
        c.emit(
            op::LatentQkv{angles, rows_of(shape.query_columns()),
                          rows_of(std::int64_t{2} * shape.heads * rope_dim + shape.out_columns()),
                          rows_of(16 + rope_dim), rows_of(shape.qkv_columns()), shape, rope_dim,
                          kind % 2 == 1, kind > 1});
      }
      const Tensor sinks = c.input(shape.heads);
      const Tensor log_sums = c.checked(c.input_fp32(shape.rows() * shape.heads));
      c.emit(op::AttentionSinks{sinks, rows_of(shape.out_columns()), log_sums, shape});
      c.emit(op::AttentionSinksBackward{sinks, rows_of(shape.out_columns()), log_sums,
                                        rows_of(shape.out_columns()), c.output_fp32(log_sums.count),
                                        shape});
    }
  });
}

}  // namespace
}  // namespace parorch::test
