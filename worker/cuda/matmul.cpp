#include "worker/cuda/matmul.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "worker/cuda/lt_matmul.hpp"
#include "worker/cuda/runtime/disk_cache.hpp"
#include "worker/cuda/runtime/timer.hpp"

namespace parorch::cuda {

struct Choice {
  std::shared_ptr<LtMatmul> matmul;
  cublasLtMatmulAlgo_t algorithm{};
  double ms = 0;
};

namespace {

constexpr int kCandidates = 16;
constexpr std::size_t kFinalists = 4;
constexpr double kFlopsWorthTuning = 1e9;

/// Most fused first.
std::vector<Fusion> fusions_for(const op::Matmul& op) {
  if (!op.bias || operand_alignment(op) < 16 || op.n % 8 != 0) return {Fusion::none};
  // The library's GELU is too coarse for the fp32 mode, and missing in fp8.
  if (!op.gelu || op.a.type != DType::bf16) return {Fusion::bias, Fusion::none};
  return {Fusion::bias_and_gelu, Fusion::bias, Fusion::none};
}

/// Times the candidates on the matmul's own operands: all briefly, then the best few at length.
Choice fastest(std::vector<Choice> choices, const op::Matmul& op, const LaunchContext& context,
               void* workspace) {
  const auto run = [&](const Choice& c) {
    return c.matmul->run(op, c.algorithm, context, workspace);
  };
  fill_at_random(op, context);
  std::erase_if(choices, [&](const Choice& c) { return run(c) != CUBLAS_STATUS_SUCCESS; });
  if (choices.empty()) throw std::runtime_error("cuBLASLt cannot run " + key_of(op));
  for (Choice& choice : choices) choice.ms = time_ms([&] { run(choice); }, 3, context.stream);
  std::ranges::sort(choices, {}, &Choice::ms);
  std::vector<Work> finalists;
  for (std::size_t i = 0; i < std::min(choices.size(), kFinalists); ++i) {
    finalists.emplace_back([&, i] { run(choices[i]); });
  }
  const std::vector<double> ms = race_ms(finalists, context.stream);
  const auto best = std::ranges::min_element(ms);
  fmt::print(stderr, "{}: {:.4f} ms, the best of {}\n", key_of(op), *best, choices.size());
  return choices[best - ms.begin()];
}

}  // namespace

std::string key_of(const op::Matmul& op) {
  return fmt::format("matmul {}x{}x{} {}{} types {} {} aligned {}{}{}{}{}", op.m, op.n, op.k,
                     op.transpose_a ? 't' : 'n', op.transpose_b ? 't' : 'n', size_of(op.a.type),
                     size_of(op.out.type), operand_alignment(op), op.bias ? " bias" : "",
                     op.addend ? " addend" : "", op.gelu ? " gelu" : "",
                     op.a.type == DType::e5m2 ? " e5m2" : "");
}

void fill_at_random(const op::Matmul& op, const LaunchContext& context) {
  for (Tensor operand : {op.a, op.b, op.addend, op.bias, op.scales.a, op.scales.b}) {
    // The bytes of random floats make fp8 values that are varied enough.
    if (is_fp8(operand.type))
      operand = {operand.buffer, DType::bf16, operand.offset / 2, operand.count / 2};
    if (operand) launch(op::Initialize{.weight = operand, .deviation = 0.1F}, context);
  }
}

struct Matmuls::State {
  bool tune = false;
  Owned<cublasLtHandle_t, cublasLtDestroy> handle;
  DiskCache cache{tuning_scope()};
  std::map<std::string, Choice> choices;

  /// A cache entry is the fusion's byte, then the algorithm's.
  std::optional<Choice> recall(const op::Matmul& op) const {
    const std::optional<std::string> entry = cache.find(key_of(op));
    if (!entry || entry->size() != 1 + sizeof(cublasLtMatmulAlgo_t)) return std::nullopt;
    Choice choice{std::make_shared<LtMatmul>(handle.get(), op, static_cast<Fusion>(entry->at(0)))};
    std::memcpy(&choice.algorithm, entry->data() + 1, sizeof choice.algorithm);
    return choice;
  }

  void remember(const op::Matmul& op, const Choice& choice) const {
    std::string entry(1 + sizeof choice.algorithm, static_cast<char>(choice.matmul->fusion()));
    std::memcpy(entry.data() + 1, &choice.algorithm, sizeof choice.algorithm);
    cache.store(key_of(op), entry);
  }

  Choice choose(const op::Matmul& op, const LaunchContext& context, void* workspace) const {
    const double flops = 2.0 * static_cast<double>(op.m * op.n) * static_cast<double>(op.k);
    // A router's logits are not tuned, so that all tensor-parallel ranks round them alike.
    const bool routes = op.transpose_b && op.a.type == DType::bf16 && op.out.type == DType::fp32;
    const bool large = !routes && op.a.type != DType::fp32 && flops >= kFlopsWorthTuning;
    if (auto known = large ? recall(op) : std::nullopt) return *known;
    const bool timed = tune && large;
    std::vector<Choice> all;
    for (const Fusion fusion : fusions_for(op)) {
      if (!all.empty() && (!timed || fusion == Fusion::none)) break;
      const auto matmul = std::make_shared<LtMatmul>(handle.get(), op, fusion);
      for (const auto& algorithm : matmul->candidates(op, context, timed ? kCandidates : 1)) {
        all.push_back({matmul, algorithm});
      }
    }
    if (all.empty()) throw std::runtime_error("cuBLASLt has no algorithm for " + key_of(op));
    if (!timed) return all.front();
    Choice best = fastest(std::move(all), op, context, workspace);
    remember(op, best);
    return best;
  }
};

Matmuls::Matmuls(bool tune) : state_(std::make_unique<State>()) {
  cublasLtHandle_t handle = nullptr;
  check(cublasLtCreate(&handle), "starting");
  state_->handle.reset(handle);
  state_->tune = tune;
}

Matmuls::~Matmuls() = default;

void Matmuls::prepare(const op::Matmul& op, const LaunchContext& context, void* workspace) {
  const std::string key = key_of(op);
  if (!state_->choices.contains(key)) state_->choices[key] = state_->choose(op, context, workspace);
}

void Matmuls::run(const op::Matmul& op, const LaunchContext& context, void* workspace) {
  const std::string key = key_of(op);
  const Choice& choice = state_->choices.at(key);
  check(choice.matmul->run(op, choice.algorithm, context, workspace), key);
}

std::string Matmuls::tuning_scope() {
  const cudaDeviceProp device = device_properties();
  return fmt::format("{}, {} SMs, cuBLASLt {}", device.name, device.multiProcessorCount,
                     library_version());
}

std::string Matmuls::library_version() { return dotted_version(cublasLtGetVersion()); }

}  // namespace parorch::cuda
