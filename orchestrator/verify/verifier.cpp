#include "orchestrator/verify/verifier.hpp"

#include <fmt/format.h>

#include "common/analysis/deadlock.hpp"
#include "common/protocol/digest.hpp"
#include "common/train/step.hpp"

namespace parorch {
namespace {

std::optional<std::string> deadlock_in(const Resolved& run) {
  std::vector<Program> programs;
  programs.reserve(run.config.ranks);
  for (int rank = 0; rank < run.config.ranks; ++rank) {
    programs.push_back(build_step(run.config, run.model, rank));
  }
  return find_deadlock(programs);
}

std::string failure_of(const GroupOutcome& outcome) {
  std::string text = fmt::format("{}: {}", status_name(outcome.status), outcome.error);
  if (outcome.failure && !outcome.failure->hint.empty()) text += "; " + outcome.failure->hint;
  return text;
}

}  // namespace

RunTask inspected_task(const Resolved& run) {
  RunTask task = make_task(run);
  task.job[protocol::kDigestsKey] = true;
  return task;
}

Verifier::Run Verifier::run(const Resolved& config) {
  const std::filesystem::path logs = folder_ / run_name(config);
  return {run_group(session_, inspected_task(config), logs), logs};
}

const Verifier::Run& Verifier::run_once(const Resolved& config) {
  if (!alone_.contains(config.id)) alone_.emplace(config.id, run(config));
  return alone_.at(config.id);
}

Comparison Verifier::compare(const Check& check, const GroupOutcome& group) {
  const GroupOutcome& alone = run_once(check.alone).outcome;
  const Config& config = check.layout.config;
  const DType dtype = config.fp8 ? DType::e4m3 : config.dtype;
  Comparison found = compare_training(alone, group, dtype);
  if (found.mismatch.empty() || dtype == DType::fp32) return found;
  // Trained weights can be so sensitive that bf16 alone moves a gradient by a quarter.
  const GroupOutcome& rounded = run_once(check.rounded).outcome;
  if (rounded.status != Status::ok) return found;
  const Comparison rounding = compare_training(alone, rounded, dtype);
  session_.console.notice(fmt::format(
      "on one rank, {} moves this model's loss by {:.2g} and its gradients by up to {:.2g}",
      config.fp8 ? "fp8" : "bf16", rounding.max_loss_error, rounding.max_grad_error));
  return compare_training(alone, group, dtype, rounding);
}

Json Verifier::verify(const Check& check) {
  const Config& config = check.layout.config;
  Json entry = {{"strategy", strategy_label(config)}, {"config", config}, {"ok", false}};
  for (const char* name : {"max_loss_error", "max_grad_error", "error", "tensor", "logs"}) {
    entry[name] = nullptr;
  }
  if (const auto deadlock = deadlock_in(check.layout)) {
    entry["error"] = "the ranks' programs disagree: " + *deadlock;
    return entry;
  }
  const Run& alone = run_once(check.alone);
  if (alone.outcome.status != Status::ok) {
    entry["error"] = "the fp32 run on one rank ended as " + failure_of(alone.outcome);
    entry["logs"] = alone.logs;
    return entry;
  }
  const Run group = run(check.layout);
  entry["logs"] = group.logs;
  if (group.outcome.status != Status::ok) {
    entry["error"] = failure_of(group.outcome);
    return entry;
  }
  const Comparison found = compare(check, group.outcome);
  entry["ok"] = found.mismatch.empty();
  entry["max_loss_error"] = found.max_loss_error;
  entry["max_grad_error"] = found.max_grad_error;
  if (!found.mismatch.empty()) entry["error"] = found.mismatch;
  if (found.tensor) entry["tensor"] = *found.tensor;
  return entry;
}

}  // namespace parorch
