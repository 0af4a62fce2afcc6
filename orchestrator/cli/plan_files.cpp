#include "orchestrator/cli/plan_files.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/error.hpp"
#include "common/config/stack.hpp"
#include "common/plan/layouts.hpp"
#include "orchestrator/plan/export.hpp"
#include "orchestrator/plan/export_files.hpp"

namespace parorch {
namespace {

/// The best of the layouts that a DeepSpeed config can express, which the whole plan may have
/// passed over.
Config best_for_deepspeed(const PlannedJob& job, const SearchEffort& effort) {
  std::vector<Config> layouts = layouts_of(job);
  std::erase_if(layouts, [](const Config& c) {
    return c.tp * c.pp * c.ep * c.cp > 1 || c.shard_group_size() < c.dp_cp();
  });
  if (!layouts.empty()) {
    const Plan plan = plan_or_offload(job, std::move(layouts), effort);
    if (plan.fits()) return plan.layouts.front().config;
  }
  throw InputError(
      "a DeepSpeed config cannot split a model by tp, pp, cp or ep, and no layout without them was "
      "found to fit; plan with --tp 1 --pp 1 --cp 1 --ep 1 to see how many ranks would do");
}

/// A stack's files refuse some layouts for some models, and then the next best will do.
std::string export_best(const std::string& folder, const Plan& plan, const PlannedJob& job) {
  std::string refusal;
  for (const auto& [config, prediction] : plan.fitting()) {
    try {
      export_layout(stack_of(config).export_format, config, job.run.model, job.hardware,
                    std::filesystem::absolute(folder));
    } catch (const InputError& error) {
      if (refusal.empty()) refusal = error.what();
      continue;
    }
    std::string said = export_for_stack(folder, config, job);
    if (refusal.empty()) return said;
    return fmt::format(
        "The best layout cannot be exported: {}.\nThe files have the best that can, at {:.1f} ms a "
        "step: {}\n{}",
        refusal, prediction.time.step_ms, flags_of(layout_keys(config)), said);
  }
  return export_for_stack(folder, plan.layouts.front().config, job);  // It throws.
}

}  // namespace

bool writes_plan_files(const Arguments& arguments) {
  return arguments.has("--export") || arguments.has("--emit") || arguments.has("--emit-deepspeed");
}

std::string write_plan_files(const Arguments& arguments, const PlannedJob& job, const Plan& plan,
                             const SearchEffort& effort) {
  constexpr int kUsualEmitted = 5;
  std::string text;
  if (const std::string path = arguments.text("--emit-deepspeed"); !path.empty())
    text += write_deepspeed_config(path, best_for_deepspeed(job, effort));
  if (arguments.has("--export")) text += export_best(arguments.text("--export"), plan, job);
  if (const std::string path = arguments.text("--emit"); !path.empty()) {
    const auto count =
        std::min<std::size_t>(plan.fitting().size(), arguments.count("--top", kUsualEmitted, 1));
    text += write_sweep(path, job.keys, plan.fitting().first(count));
  }
  return text;
}

}  // namespace parorch
