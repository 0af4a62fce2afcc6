#include "worker/cuda/fusions.hpp"

#include <fmt/format.h>

#include "worker/cuda/hopper/matmuls.hpp"
#include "worker/cuda/matmul.hpp"

namespace parorch::cuda {
namespace {

std::string fusion_key(Fusible work) {
  return fmt::format("{}, fused with {}", key_of(work.matmul),
                     work.then != nullptr ? name_of(*work.then) : "its epilogue");
}

}  // namespace

Fusions::Fusions(bool tune, bool keep_gradients)
    : enabled_(!switched_off(kSwitch)),
      tune_(tune),
      keep_gradients_(keep_gradients),
      cache_(Matmuls::tuning_scope()) {}

Work Fusions::kernel_for(Fusible work, const LaunchContext& context) const {
  const op::Matmul& matmul = work.matmul;
  if (work.then == nullptr && hopper::supports(matmul)) {
    return [&] { hopper::launch(matmul, context); };
  }
  if (const auto* then = std::get_if<op::GeluBackward>(work.then);
      then != nullptr && hopper::supports(matmul, *then)) {
    return [&, then] { hopper::launch(matmul, *then, context); };
  }
  if (const auto* then = std::get_if<op::AdamW>(work.then);
      then != nullptr && hopper::supports(matmul, *then)) {
    return [&, then] { hopper::launch(matmul, *then, keep_gradients_, context); };
  }
  return nullptr;
}

void Fusions::prepare(Fusible work, const Work& apart, const LaunchContext& context) {
  const Work together = kernel_for(work, context);
  const std::string key = fusion_key(work);
  if (!enabled_ || !together || fused_.contains(key)) return;
  std::optional<std::string> verdict = tune_ ? cache_.find(key) : "fused";
  if (!verdict) {
    fill_at_random(work.matmul, context);
    const std::vector<double> ms = race_ms({together, apart}, context.stream);
    fmt::print(stderr, "{}: {:.4f} ms, against {:.4f} ms apart\n", key, ms[0], ms[1]);
    verdict = ms[0] < ms[1] ? "fused" : "apart";
    cache_.store(key, *verdict);
  }
  fused_[key] = verdict == "fused";
}

bool Fusions::run(Fusible work, const LaunchContext& context) const {
  const auto verdict = fused_.find(fusion_key(work));
  const Work together =
      verdict != fused_.end() && verdict->second ? kernel_for(work, context) : nullptr;
  if (together) together();
  return static_cast<bool>(together);
}

bool Fusions::run(const op::GroupedMatmul& op, const Op* then, const LaunchContext& context) const {
  const auto fuse = [&](const auto* next) {
    const bool can = enabled_ && next != nullptr && hopper::supports(op, *next);
    if (can) hopper::launch(op, *next, context);
    return can;
  };
  if (fuse(std::get_if<op::Activate>(then)) || fuse(std::get_if<op::ActivateBackward>(then)) ||
      fuse(std::get_if<op::SumSquares>(then)))
    return true;
  enabled_&& hopper::supports(op) ? hopper::launch(op, context) : launch(op, context);
  return false;
}

}  // namespace parorch::cuda
