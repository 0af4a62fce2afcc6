// Each operation of a block against its CPU twin, at real widths and at odd sizes.
#include <doctest/doctest.h>

#include "tests/cuda/twin.hpp"

namespace parorch::test {
namespace {

struct Size {
  std::int64_t rows, columns;
  [[nodiscard]] std::int64_t count() const { return rows * columns; }
};

constexpr std::array<Size, 7> kSizes = {
    {{1024, 768}, {515, 2048}, {130, 2560}, {70, 5120}, {9, 9000}, {37, 66}, {1, 8}}};

void for_each_size(const std::function<void(Case&, Size)>& write) {
  check_twins([&](Case& c) {
    for (const Size size : kSizes) write(c, size);
  });
}

void write_matmuls(Case& c, std::int64_t m, std::int64_t n, std::int64_t k) {
  const Tensor x = c.input(m * k);
  const Tensor weight = c.input(n * k, 0.03F);
  const Tensor bias = c.input(n);
  const Tensor grad = c.input(m * n);
  const auto twice_rounded = [&] { return c.checked(c.scratch(m * n), loose(c)); };
  c.emit(op::Matmul{x, weight, {}, {}, c.output(m * n), {}, m, n, k, false, true});
  c.emit(op::Matmul{x, weight, bias, grad, twice_rounded(), {}, m, n, k, false, true});
  c.emit(op::Matmul{x, weight, bias, {}, twice_rounded(), twice_rounded(), m, n, k, false, true});
  c.emit(op::Matmul{grad, weight, {}, {}, c.output(m * k), {}, m, k, n, false, false});
  c.emit(op::Matmul{grad, x, {}, {}, c.output(n * k), {}, n, k, m, true, false});
  for (const Tensor& sum : {c.checked(c.input(n * k)), c.checked(c.input_fp32(n * k))}) {
    c.emit(op::Matmul{grad, x, {}, sum, sum, {}, n, k, m, true, false});
  }
}

TEST_CASE("matmuls, with every epilogue and transposition") {
  check_twins([](Case& c) {
    write_matmuls(c, 512, 3072, 768);
    write_matmuls(c, 64, 176, 64);
    write_matmuls(c, 37, 53, 29);
  });
}

TEST_CASE("matmuls fused with GELU and with its gradient") {
  const auto write = [](Case& c) {
    for (const auto& [m, n, k] : {std::tuple{2048L, 3072L, 768L}, {256L, 256L, 64L}}) {
      const auto result = [&](std::int64_t count) { return c.checked(c.scratch(count), loose(c)); };
      const Tensor x = c.input(m * k);
      const Tensor weight = c.input(n * k, 0.03F);
      c.emit(op::Matmul{
          x, weight, c.input(n), {}, result(m * n), result(m * n), m, n, k, false, true});
      const op::GeluBackward backward{c.input(m * n, 2), result(m * n), c.scratch_fp32(m / 32 * n),
                                      n};
      c.emit_pair(op::Matmul{x, weight, {}, {}, backward.grad, {}, m, n, k}, backward);
      c.emit(op::ColumnSum{backward.partial, result(n)});
    }
  };
  check_twins(write, false);
}

TEST_CASE("matmuls fused with SwiGLU, with its gradient, and with the gradient's norm") {
  const auto write = [](Case& c) {
    // The first has more tiles than there are multiprocessors.
    for (const auto& [m, n, k] : {std::tuple{2560L, 4352L, 128L}, {256L, 256L, 64L}}) {
      const auto result = [&](std::int64_t count) {
        return c.checked(c.input(count), 2 * loose(c));
      };
      const Tensor x = c.input(m * k);
      const Tensor weight = c.input(n * k, 0.05F);
      const op::Activate forward{result(m * n), result(m * n / 2), n / 2};
      c.emit_pair(op::Matmul{x, weight, {}, {}, forward.x, {}, m, n, k, false, true}, forward);
      const op::ActivateBackward backward{c.scratch(m * n), result(2 * m * n), n};
      c.emit_pair(op::Matmul{x, weight, {}, {}, backward.grad_out, {}, m, n, k}, backward);
      const op::SumSquares norm{
          result(m * n), c.scratch_fp32(m * n / op::kSquaresChunk), {0, m * n}};
      c.emit_pair(op::Matmul{x, weight, {}, norm.grad, norm.grad, {}, m, n, k, true}, norm);
      c.emit(op::Sum{norm.squares, c.checked(c.scratch_fp32(1), 1e-3)});
    }
  };
  check_twins(write, false);
}

TEST_CASE("add, zero and sums") {
  for_each_size([](Case& c, Size size) {
    const Tensor a = c.input(size.count());
    const Tensor b = c.checked(c.input(size.count()));
    c.emit(op::Add{a, b, c.input(size.columns), c.output(size.count())});
    c.emit(op::Add{a, {}, c.input(size.columns), c.output(size.count()), 0.22F});
    c.emit(op::Add{a, b, {}, b});
    const std::int64_t half = size.columns / 2;
    for (const Tensor& from : {a, c.input_fp32(size.count())}) {
      c.emit(op::CopyMatrix{from.slice(half, size.count() - half), c.checked(c.input(size.count())),
                            size.rows, half, size.columns, half, 1.5F, from != a});
    }
    c.emit(op::Zero{c.checked(c.input(size.count())).slice(3, size.count() / 2)});
    c.emit(op::ColumnSum{a, c.output(size.columns)});
    c.emit(op::ColumnSum{a, c.checked(c.input_fp32(size.columns)), true});
    c.emit(op::ColumnSum{c.input_fp32(size.count()), c.checked(c.input(size.columns)), true});
    c.emit(op::Sum{c.constant(std::vector<float>(size.count(), 0.25F)), c.output_fp32(1), 0.5F});
  });
}

TEST_CASE("GELU's gradient") {
  for_each_size([](Case& c, Size size) {
    const Tensor partial = c.scratch_fp32(32 * size.columns);
    const Tensor grad = c.checked(c.input(size.count()));
    c.emit(op::GeluBackward{c.input(size.count(), 2), grad, partial, size.columns});
    c.emit(op::ColumnSum{partial, c.output(size.columns)});
  });
}

TEST_CASE("activations, plain and gated") {
  for (const Activation function : {Activation::gelu_tanh, Activation::gelu, Activation::silu,
                                    Activation::relu, Activation::clamped_swiglu}) {
    CAPTURE(function);
    for_each_size([&](Case& c, Size size) {
      for (const bool gated : {false, true}) {
        const Tensor x = c.checked(c.input((gated ? 2 : 1) * size.count(), 3));
        c.emit(op::Activate{x, c.output(size.count()), size.columns, function, gated});
        c.emit(op::ActivateBackward{c.input(size.count()), x, size.columns, function, gated});
      }
    });
  }
}

TEST_CASE("LayerNorm and RMSNorm") {
  for (const int sums : {1, 2, 3}) {
    CAPTURE(sums);
    for_each_size([&](Case& c, Size size) {
      const bool rms = sums == 1;
      const Tensor x = c.input(size.count(), 2, 3);
      const Tensor weight = c.input(size.columns, 0.2F, 1);
      const Tensor stats = c.output_fp32(2 * size.rows);
      const Tensor bias = rms ? Tensor{} : c.input(size.columns);
      c.emit(op::Norm{x, weight, bias, c.output(size.count()), stats, 1e-5F});
      const float offset = rms ? 1 : 0;
      c.emit(op::Norm{x, weight, bias, c.output(size.count()), stats, 1e-5F, offset,
                      c.input(size.count())});
      const Tensor passing = sums == 2 ? Tensor{} : c.input(size.count());
      const Tensor partial = c.scratch_fp32(size.columns * sums * 16);
      c.emit(op::NormBackward{c.input(size.count()), x, weight, stats, passing,
                              c.output(size.count()), partial, sums, rms, offset});
      c.emit(op::ColumnSum{partial, c.output_fp32(sums * size.columns)});
    });
  }
}

}  // namespace
}  // namespace parorch::test
