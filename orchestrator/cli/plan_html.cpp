#include "orchestrator/cli/plan_html.hpp"

#include "common/base/values.hpp"
#include "common/plan/layouts.hpp"
#include "orchestrator/plan/tables.hpp"
#include "orchestrator/report/plan_page.hpp"

namespace parorch {
namespace {

/// As a report names a layout: "zero1_tp2_pp1 micro_batch=1 recompute=full".
std::string planned_name(const Config& config) {
  Json keys = layout_keys(config);
  for (const char* shown : {"strategy", "tp", "pp", "cp", "ep", "grad_dtype"}) keys.erase(shown);
  std::string name = strategy_label(config);
  for (const auto& item : keys.items()) name += " " + item.key() + "=" + plain_text(item.value());
  return name;
}

}  // namespace

std::string plan_html(const Plan& plan, const PlannedJob& job, const std::string& command) {
  constexpr std::size_t kMostOfAKind = 250;  // Of those that fit, and of the others.
  const Config& best = plan.layouts.front().config;
  const std::int64_t limit_bytes =
      best.memory_limit_bytes > 0 ? best.memory_limit_bytes : job.hardware.memory_bytes;
  report::PlanPage page{.model = job.run.model.name,
                        .heading = job_heading(job, best),
                        .on_gpus = best.backend == BackendKind::cuda,
                        .limit_gb = static_cast<double>(limit_bytes) / 1e9,
                        .command = command,
                        .legal = std::max(plan.legal, plan.layouts.size())};
  page.heading.pop_back();
  std::array<std::size_t, 2> counts{};
  for (const PlannedLayout& layout : plan.layouts) {
    const auto& [config, prediction] = layout;
    if (++counts.at(prediction.fits ? 1 : 0) > kMostOfAKind) continue;
    const LayoutFigures figures = figures_of(layout, job, {});
    page.rows.push_back({.layout = planned_name(config),
                         .tokens_per_rank = figures.tokens_per_s / config.ranks,
                         .mfu = figures.mfu,
                         .step_ms = prediction.time.step_ms,
                         .exposed_communication_ms = prediction.time.exposed_communication_ms,
                         .bubble_ms = prediction.time.bubble_ms,
                         .memory_gb = static_cast<double>(prediction.device_bytes) / 1e9,
                         .fits = prediction.fits,
                         .too_close_to_call = prediction.too_close_to_call});
  }
  return page_text(page);
}

}  // namespace parorch
