// The host's optimizer in bf16, which no CPU run reaches.
#include "worker/host/host_side.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "common/program/builder.hpp"

namespace parorch::test {
namespace {

/// Longer than a thread's chunk, with partial rows at both ends.
constexpr MatrixSlice kStrip{333, 100, 333 * 210 + 7};
constexpr op::Schedule kSchedule{1e-3F, 10, 1000};

/// An update's operands on the host: random masters and gradients, and zero moments.
struct Fixture {
  Fixture(DType type, DType grad_type, bool by_column) {
    Builder builder(program, false);
    const auto tensor = [&](DType of, std::int64_t count = kStrip.count) {
      return builder.on_host(MemorySpace::host, of, count);
    };
    update = {.grad = tensor(grad_type),
              .schedule = tensor(DType::fp32, 3),
              .total_squares = tensor(DType::fp32, 1),
              .corrections = by_column ? tensor(DType::fp32, 2 * kStrip.width) : Tensor{},
              .weight = tensor(type),
              .remainder = type == DType::bf16 ? tensor(DType::int16) : Tensor{},
              .mean = tensor(DType::fp32),
              .square = tensor(DType::fp32),
              .decayed = {1001, kStrip.count - 50},
              .first_column = kStrip.first,
              .weight_decay = 0.1F,
              .clip = 1,
              .scale = 0.25F};
    columns = tensor(DType::int32, 3);
    state = tensor(DType::fp32, 3 * kStrip.rows() * 3);
    plan = plan_memory(program);
    host = std::make_unique<HostSide>(plan, 3, [] {});
    host->perform(op::HostInitialize{{update.weight, update.remainder, {}, 1, 0, 0.02F}});
    *host->address<op::Schedule>(update.schedule) = kSchedule;
    *floats(update.total_squares) = 4;
    for (std::int64_t i = 0; i < update.corrections.count; ++i)
      floats(update.corrections)[i] = static_cast<float>(1 + i % 7);
    for (std::int64_t i = 0; i < kStrip.count; ++i) {
      if (grad_type == DType::fp32) floats(update.grad)[i] = grad(i);
      if (grad_type == DType::bf16)
        host->address<std::uint16_t>(update.grad)[i] = split_float(grad(i)).bf16;
    }
  }

  static float grad(std::int64_t i) {
    return join_float({split_float(random_normal(2, i)).bf16, 0});
  }
  [[nodiscard]] float* floats(const Tensor& tensor) const { return host->address<float>(tensor); }
  [[nodiscard]] Masters masters() const {
    return {host->address(update.weight), host->address<std::int16_t>(update.remainder)};
  }
  [[nodiscard]] std::string bytes() const {
    return {static_cast<const char*>(static_cast<void*>(host->data())),
            static_cast<std::size_t>(plan.host_bytes)};
  }

  Program program;
  MemoryPlan plan;
  op::HostAdamW update;
  Tensor columns, state;
  std::unique_ptr<HostSide> host;
};

template <class Check>
void in_every_form(Check check) {
  for (const auto& [type, grad_type] : {std::pair(DType::fp32, DType::fp32),
                                        {DType::bf16, DType::fp32},
                                        {DType::bf16, DType::bf16}}) {
    for (const bool by_column : {false, true}) check(type, grad_type, by_column);
  }
}

TEST_CASE("host AdamW keeps fp32's precision in every form, attached or detached") {
  in_every_form([](DType type, DType grad_type, bool by_column) {
    Fixture f(type, grad_type, by_column);
    f.host->perform(f.update);
    f.update.detached = true;
    f.host->perform(f.update);
    *f.host->address<op::Schedule>(f.update.schedule) = {};  // A later step's must not count.
    f.host->perform(op::AwaitHost{f.update.grad, f.update.corrections, f.update.weight});

    double worst = 0;
    for (std::int64_t i = 0; i < kStrip.count; ++i) {
      const std::int64_t column = (kStrip.first + i) % kStrip.width;
      const double of_mean = by_column ? 1 + 2 * column % 7 : kSchedule.mean_correction;
      const double of_square = by_column ? 1 + (2 * column + 1) % 7 : kSchedule.square_correction;
      const double grad = Fixture::grad(i) * 0.25 / (2 + 1e-6);
      double master = 0.02F * random_normal(1, i);
      double mean = 0;
      double square = 0;
      for (int step = 0; step < 2; ++step) {
        mean = 0.9 * mean + 0.1 * grad;
        square = 0.999 * square + 0.001 * grad * grad;
        master *= f.update.decayed.contains(i) ? 1 - 1e-4 : 1;
        master -= 1e-3 * of_mean * mean / (std::sqrt(of_square * square) + 1e-8);
      }
      worst = std::max({worst, std::abs(f.masters().get(i) - master),
                        std::abs(f.floats(f.update.mean)[i] - mean),
                        std::abs(f.floats(f.update.square)[i] - square)});
    }
    CHECK(worst < 5e-8);
  });
}

TEST_CASE("host AdamW gives the same bits with every width of vector, and keeps a NaN") {
  in_every_form([](DType type, DType grad_type, bool by_column) {
    std::string first;
    for (const AdamKernel& kernel : adam_kernels()) {
      const Fixture f(type, grad_type, by_column);
      const HostUpdate update{f.host->address(f.update.grad),
                              grad_type,
                              f.masters(),
                              f.floats(f.update.mean),
                              f.floats(f.update.square),
                              f.floats(f.update.corrections),
                              kStrip,
                              kSchedule,
                              f.update.decayed,
                              0.1F};
      kernel.run(update, {0, kStrip.count});
      if (first.empty()) first = f.bytes();
      CHECK_MESSAGE((f.bytes() == first), kernel.instructions);

      std::memset(update.mean + 40, 0xff, sizeof(float));
      kernel.run(update, {0, 128});
      CHECK(std::isnan(update.masters.get(40)));
    }
  });
}

TEST_CASE("a kept column's bf16 master and moments move out and back with all their bits") {
  const Fixture f(DType::bf16, DType::bf16, false);
  f.host->perform(f.update);
  std::ranges::copy(std::array{1, 333, 0}, f.host->address<std::int32_t>(f.columns));
  op::MoveKept move{f.columns,     f.state,         f.update.weight, f.update.remainder,
                    f.update.mean, f.update.square, kStrip};
  f.host->perform(move);
  const std::int64_t last_of_first_row = kStrip.width - kStrip.first - 1;
  CHECK(f.floats(f.state)[0] == 0);  // The first row has no column 0.
  CHECK(f.floats(f.state)[1] == f.masters().get(last_of_first_row));

  const std::string before = f.bytes();
  for (const std::int64_t i : {last_of_first_row, last_of_first_row + 1}) {
    f.masters().set(i, 7);
    f.floats(f.update.mean)[i] = f.floats(f.update.square)[i] = 7;
  }
  move.back = true;
  f.host->perform(move);
  CHECK((f.bytes() == before));
}

}  // namespace
}  // namespace parorch::test
