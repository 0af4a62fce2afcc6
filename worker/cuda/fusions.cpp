#include "worker/cuda/fusions.hpp"

#include <fmt/format.h>

#include <bit>

#include "worker/cuda/hopper/matmuls.hpp"
#include "worker/cuda/matmul.hpp"

namespace parorch::cuda {
namespace {

/// Null unless it is an update of other weights than the matmul's.
const op::AdamW* update_beside(Fusible work) {
  const auto* update = std::get_if<op::AdamW>(work.then);
  return update != nullptr && update->total_squares ? update : nullptr;
}

std::string fusion_key(Fusible work) {
  std::string key = fmt::format("{}, fused with {}", key_of(work.matmul),
                                work.then != nullptr ? name_of(*work.then) : "its epilogue");
  if (const op::AdamW* update = update_beside(work))
    key += fmt::format(" of about 2^{} others",
                       std::bit_width(static_cast<std::uint64_t>(update->grad.count)));
  return key;
}

/// Before timing: AdamW does nothing on a schedule of zeros.
void fill_operands(Fusible work, const LaunchContext& context) {
  fill_at_random(work.matmul, context);
  if (const auto* update = std::get_if<op::AdamW>(work.then))
    launch(op::Initialize{.weight = update->schedule, .mean = 1}, context);
}

}  // namespace

Fusions::Fusions(bool tune, bool keep_gradients)
    : enabled_(!switched_off(kSwitch)),
      tune_(tune),
      keep_gradients_(keep_gradients),
      cache_(Matmuls::tuning_scope()) {}

Work Fusions::kernel_for(Fusible work, const LaunchContext& context) const {
  const op::Matmul& matmul = work.matmul;
  if (work.then == nullptr)
    return hopper::supports(matmul) ? Work([&] { hopper::launch(matmul, context); }) : nullptr;
  return std::visit(
      [&]<class Then>(const Then& then) -> Work {
        if constexpr (std::is_same_v<Then, op::AdamW>) {
          if (hopper::supports(matmul, then))
            return [&] { hopper::launch(matmul, then, keep_gradients_, context); };
        } else if constexpr (requires { hopper::supports(matmul, then); }) {
          if (hopper::supports(matmul, then)) return [&] { hopper::launch(matmul, then, context); };
        }
        return nullptr;
      },
      *work.then);
}

void Fusions::prepare(Fusible work, const Work& apart, const LaunchContext& context) {
  const Work together = kernel_for(work, context);
  const std::string key = fusion_key(work);
  if (!enabled_ || !together || fused_.contains(key)) return;
  std::optional<std::string> verdict = tune_ ? cache_.find(key) : "fused";
  if (!verdict) {
    fill_operands(work, context);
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
