#include "tests/cuda/twin.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <map>
#include <nlohmann/json.hpp>
#include <thread>

#include "tests/support/harness.hpp"
#include "worker/cpu/kernels.hpp"
#include "worker/cuda/backend.hpp"
#include "worker/cuda/fusions.hpp"

namespace parorch::test {
namespace {

/// Of a group of one rank.
class Alone final : public Rendezvous {
 public:
  void put(const std::string& key, const std::string& value) override { values_[key] = value; }
  std::string get(const std::string& key) override { return values_.at(key); }
  bool any(const std::string& /*topic*/, bool own) override { return own; }

 private:
  std::map<std::string, std::string> values_;
};

constexpr double kFp32Tolerance = 2e-5;
constexpr double kBf16Tolerance = 1e-2;

void upload(Backend& gpu, const Case::Master& place, const std::vector<float>& values) {
  if (place.weight.type != DType::bf16) return gpu.write(place.weight, values.data());
  std::vector<std::uint16_t> high(values.size());
  std::vector<std::int16_t> low(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    high[i] = split_float(values[i]).bf16;
    low[i] = split_float(values[i]).remainder;
  }
  gpu.write(place.weight, high.data());
  if (place.remainder) gpu.write(place.remainder, low.data());
}

std::vector<float> download(Backend& gpu, const Case::Master& place) {
  std::vector<float> values(place.weight.count);
  if (place.weight.type != DType::bf16) {
    gpu.read(place.weight, values.data());
    return values;
  }
  std::vector<std::uint16_t> high(values.size());
  std::vector<std::int16_t> low(values.size());
  gpu.read(place.weight, high.data());
  if (place.remainder) gpu.read(place.remainder, low.data());
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = join_float({high[i], low[i]});
  return values;
}

/// The largest error, in units of the element's size plus the root mean square. NaN never passes.
double worst_error(const std::vector<float>& actual, const std::vector<float>& expected) {
  double squares = 0;
  for (const float value : expected) squares += std::isinf(value) ? 0 : double{value} * value;
  const double typical = std::sqrt(squares / static_cast<double>(expected.size()));
  double worst = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (actual[i] == expected[i]) continue;
    const double error = std::abs(actual[i] - expected[i]) / (std::abs(expected[i]) + typical);
    if (std::isnan(error)) return INFINITY;
    worst = std::max(worst, error);
  }
  return worst;
}

std::string check_type(const BackendFactory& factory, DType type, bool tune,
                       const std::function<void(Case&)>& write) {
  Case on_gpu(type, true);
  Case on_cpu(type, false);
  write(on_gpu);
  write(on_cpu);
  const MemoryPlan plan = plan_memory(on_gpu.program);
  setenv(cuda::Fusions::kSwitch, tune ? "0" : "1", 1);
  Alone alone;
  // A back end that shares its GPU does not tune.
  const std::unique_ptr<Backend> gpu = factory.create({.local_ranks = tune ? 1 : 1024});
  gpu->connect(on_gpu.program, alone);
  gpu->allocate(on_gpu.program, plan);

  std::map<int, std::vector<float>> host;
  for (std::size_t i = 0; i < on_gpu.operands.size(); ++i) {
    const Case::Operand& operand = on_gpu.operands[i];
    std::vector<float>& values = host[on_cpu.operands[i].place.weight.buffer] = operand.values;
    values.resize(operand.place.weight.count, NAN);
    upload(*gpu, operand.place, values);
  }
  gpu->run(on_gpu.program.step);
  const auto address = [&](const Tensor& t) -> void* {
    return host.at(t.buffer).data() + t.offset;
  };
  const auto threads = static_cast<int>(std::min(8U, std::thread::hardware_concurrency()));
  for (const Instruction& instruction : on_cpu.program.step) {
    cpu::execute(instruction.op, address, threads);
  }

  for (std::size_t i = 0; i < on_gpu.operands.size(); ++i) {
    const Case::Operand& operand = on_gpu.operands[i];
    if (operand.tolerance == 0) continue;
    INFO(std::string(type == DType::bf16 ? "bf16" : "fp32"), ", tensor ", i);
    const std::vector<float>& expected = host.at(on_cpu.operands[i].place.weight.buffer);
    const std::vector<float> actual = download(*gpu, operand.place);
    if (operand.place.weight.type == DType::int32) {
      CHECK(std::memcmp(actual.data(), expected.data(), operand.place.weight.bytes()) == 0);
    } else {
      CHECK(worst_error(actual, expected) <= operand.tolerance);
    }
  }
  Json figures;
  gpu->report(figures);
  return figures["attention"];
}

}  // namespace

std::vector<float> Case::random(std::int64_t count, float deviation, float mean,
                                bool as_bf16) const {
  // The CPU's writing is given the GPU's values.
  std::vector<float> values(on_gpu_ ? count : 0);
  const std::uint64_t key = random_bits(0, operands.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = mean + deviation * random_normal(key, i);
    if (as_bf16) values[i] = join_float({split_float(values[i]).bf16, 0});
  }
  return values;
}

Tensor Case::add(DType type, std::int64_t count, std::vector<float> values) {
  if (!on_gpu_ && type == DType::bf16) type = DType::fp32;
  const Tensor tensor = builder_.persistent(MemoryKind::buffers, type, count);
  operands.push_back({{tensor, {}}, std::move(values)});
  return tensor;
}

Tensor Case::input(std::int64_t count, float deviation, float mean) {
  return add(type_, count, random(count, deviation, mean, true));
}

Tensor Case::input_fp32(std::int64_t count, float deviation) {
  return add(DType::fp32, count, random(count, deviation, 0, false));
}

Tensor Case::constant(std::vector<float> values) {
  const std::int64_t count = std::ssize(values);
  return add(DType::fp32, count, std::move(values));
}

Tensor Case::ids(std::int64_t count, int limit) {
  std::vector<std::int32_t> values(count);
  for (std::int64_t i = 0; i < count; ++i) {
    const auto id = static_cast<std::int32_t>(random_bits(7, i) % limit);
    values[i] = i % 5 == 0 ? id % 3 : id;
  }
  return ids(values);
}

Tensor Case::ids(const std::vector<std::int32_t>& values) {
  std::vector<float> bits(values.size());
  std::memcpy(bits.data(), values.data(), values.size() * sizeof(float));
  return add(DType::int32, std::ssize(values), std::move(bits));
}

Case::Master Case::master(std::int64_t count) {
  if (add(type_, count, random(count, 0.02F, 0, false)).type == DType::bf16) {
    operands.back().place.remainder = builder_.persistent(MemoryKind::buffers, DType::int16, count);
  }
  return operands.back().place;
}

Tensor Case::scratch(std::int64_t count) { return add(type_, count, {}); }

Tensor Case::scratch_fp32(std::int64_t count) { return add(DType::fp32, count, {}); }

op::Quantize Case::cast(const Tensor& x, std::int64_t columns, DType type,
                        const op::ExpertRows& rows) {
  const op::Quantize cast{x,
                          add(type, x.count, {}),
                          add(type, x.count, {}),
                          scratch_fp32(1),
                          constant(std::vector<float>(op::Quantize::kHistory)),
                          columns,
                          rows};
  emit(cast);
  return cast;
}

Tensor Case::output_ids(std::int64_t count) { return checked(add(DType::int32, count, {})); }

Tensor Case::checked(const Tensor& tensor, double tolerance) {
  if (tolerance == 0) tolerance = tensor.type == DType::bf16 ? kBf16Tolerance : kFp32Tolerance;
  for (Operand& operand : operands) {
    if (operand.place.weight.buffer == tensor.buffer) operand.tolerance = tolerance;
  }
  return tensor;
}

std::string check_twins(const std::function<void(Case&)>& write, bool tune) {
  const BackendFactory factory = cuda::backend_factory();
  static const bool has_gpu = !factory.describe()["devices"].empty();
  if (!has_gpu) {
    skip("no GPU");
    return {};
  }
  check_type(factory, DType::fp32, tune, write);
  return check_type(factory, DType::bf16, tune, write);
}

void check_fp8_twins(const std::function<void(Case&)>& write, bool tune) {
  const BackendFactory factory = cuda::backend_factory();
  const Json devices = factory.describe()["devices"];
  if (devices.empty() || std::stod(devices[0]["capability"].get<std::string>()) < 8.9)
    return skip("no GPU with fp8");
  check_type(factory, DType::bf16, tune, write);
}

}  // namespace parorch::test
