#include "worker/cuda/fusions.hpp"

#include <fmt/core.h>

#include <cstdlib>

#include "worker/cuda/hopper/products.hpp"
#include "worker/cuda/matmul.hpp"

namespace parorch::cuda {
namespace {

/// Empty if no kernel does this work on this device.
Work fused_kernel(Fusible work, const Site& site) {
  const op::Matmul& product = work.product;
  if (work.then == nullptr) {
    return hopper::supports(product) ? Work([&] { hopper::launch(product, site); }) : nullptr;
  }
  return std::visit(
      [&](const auto& then) -> Work {
        if constexpr (requires { hopper::supports(product, then); }) {
          if (hopper::supports(product, then)) return [&] { hopper::launch(product, then, site); };
        }
        return nullptr;
      },
      *work.then);
}

bool asked_for() {
  const char* setting = std::getenv(Fusions::kSwitch);
  return setting != nullptr && std::string_view(setting) == "1";
}

std::string fusion_key(Fusible work) {
  return fmt::format("{}, fused with {}", key_of(work.product),
                     work.then != nullptr ? name_of(*work.then) : "its epilogue");
}

}  // namespace

Fusions::Fusions(bool tune) : enabled_(asked_for()), tune_(tune), cache_(Matmuls::tuning_scope()) {}

void Fusions::prepare(Fusible work, const Work& apart, const Site& site) {
  const Work together = fused_kernel(work, site);
  const std::string key = fusion_key(work);
  if (!enabled_ || !together || fused_.contains(key)) return;
  std::optional<std::string> verdict = tune_ ? cache_.find(key) : "fused";
  if (!verdict) {
    fill_at_random(work.product, site);
    const std::vector<double> ms = race_ms({together, apart}, site.stream);
    fmt::print(stderr, "{}: {:.4f} ms, against {:.4f} ms apart\n", key, ms[0], ms[1]);
    verdict = ms[0] < ms[1] ? "fused" : "apart";
    cache_.store(key, *verdict);
  }
  fused_[key] = verdict == "fused";
}

bool Fusions::run(Fusible work, const Site& site) const {
  const auto verdict = fused_.find(fusion_key(work));
  const Work together =
      verdict != fused_.end() && verdict->second ? fused_kernel(work, site) : nullptr;
  if (together) together();
  return static_cast<bool>(together);
}

}  // namespace parorch::cuda
