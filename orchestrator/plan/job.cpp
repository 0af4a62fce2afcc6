#include "orchestrator/plan/job.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/error.hpp"
#include "common/base/text.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/config/stack.hpp"
#include "common/plan/fit.hpp"
#include "common/plan/layouts.hpp"

namespace parorch {
namespace {

Json keys_on(const Hardware& hardware, const Json& given) {
  Json keys = Json::object();
  for (const auto& item : given.items()) {
    if (!item.value().is_null()) keys[item.key()] = item.value();
  }
  if (!keys.contains("ranks"))
    throw InputError(
        "plan needs --ranks: how many devices to plan for, a list such as 8,16,32, or fewest");
  if (keys.contains("command")) {
    throw InputError(
        "a prediction is for a --stack, not for a command; plan without --command, and run the "
        "sweep from --emit with it");
  }
  const char* backend = hardware.gpu ? "cuda" : "cpu";
  if (keys.value("backend", backend) != backend) {
    throw InputError(
        fmt::format("{} is a profile of backend {}; leave out --backend, or use a "
                    "profile from parorch probe --backend {}",
                    hardware.name, backend, plain_text(keys["backend"])));
  }
  keys["backend"] = backend;
  if (!hardware.gpu) keys.emplace("threads", hardware.threads);
  const int ranks = keys["ranks"];
  auto nodes = static_cast<int>(ceil_div(ranks, hardware.devices_per_node));
  while (ranks % nodes != 0) ++nodes;
  if (nodes > 1 && hardware.gpu) keys.emplace("nodes", nodes);
  return keys;
}

/// Empty unless the host's memory is all that a layout lacks.
std::string host_advice(const Plan& plan, const Hardware& hardware) {
  std::optional<std::int64_t> least_bytes;
  for (const PlannedLayout& layout : plan.layouts) {
    const Prediction& prediction = layout.prediction;
    const StageMemory& memory = prediction.stages[prediction.fullest];
    if (prediction.host_bytes > 0 &&
        memory.arena_bytes <= room_bytes(layout.config, hardware, memory.groups))
      least_bytes = std::min(least_bytes.value_or(prediction.host_bytes), prediction.host_bytes);
  }
  if (!least_bytes || !hardware.gpu) return "";
  return fmt::format(
      "Offload needs at least {} of host memory a GPU, and the profile has {}; if yours has more, "
      "give --host-memory.\n",
      format_bytes(*least_bytes), format_bytes(hardware.host_bytes));
}

bool may_offload(const PlannedJob& job) {
  return !job.keys.contains("offload") && stack_of(job.run.config).offload;
}

std::vector<Config> with_offload(std::vector<Config> layouts) {
  for (Config& layout : layouts) layout.offload = Offload::optimizer;
  return layouts;
}

/// About a second's work for a node's ranks, and more for a job that costs more.
std::int64_t most_instructions(const Config& config) {
  return std::clamp<std::int64_t>(std::int64_t{100'000} * config.ranks, 2'000'000, 8'000'000);
}

}  // namespace

Json without_command(Json keys) {
  for (const char* key : kKeysOfCommands) keys.erase(key);
  return keys;
}

PlannedJob job_on(const Hardware& hardware, const Json& given) {
  PlannedJob job{hardware, keys_on(hardware, given)};
  job.run = resolve_defaults(job.keys);
  const Config& config = job.run.config;
  job.keys["model"] = config.model;
  if (!config.tokens.empty()) job.keys["tokens"] = config.tokens;
  if (!config.adapter.empty()) job.keys["adapter"] = config.adapter;
  if (config.stack_profile) job.keys["stack"] = config.stack;
  if (config.fp8 && hardware.fp8_speedup == 0)
    throw InputError(fmt::format("{} has no fp8 matmuls; use dtype bf16", hardware.name));
  return job;
}

std::span<const PlannedLayout> Plan::fitting() const {
  return std::span(layouts).first(std::ranges::count_if(
      layouts, [](const PlannedLayout& layout) { return layout.prediction.fits; }));
}

std::vector<Config> layouts_of(const PlannedJob& job) {
  std::vector<Config> layouts = legal_layouts(job.run.config, job.run.model, job.keys);
  sum_gradients_alike(layouts, job.keys);
  return layouts;
}

Plan plan_of(const PlannedJob& job, const std::vector<Config>& layouts,
             const SearchEffort& effort) {
  return {rank_layouts(layouts, job.run.model, job.hardware,
                       effort.all ? kEveryLayout : most_instructions(job.run.config),
                       effort.threads, effort.most_estimated),
          layouts.size()};
}

std::vector<Config> required_layouts(const PlannedJob& job) {
  std::vector<Config> layouts = layouts_of(job);
  if (layouts.empty()) {
    throw InputError(
        "no layout is possible: " +
        layout_problem(job.run.config, job.run.model).value_or("they rule each other out"));
  }
  return layouts;
}

Plan plan_of(const PlannedJob& job, const SearchEffort& effort) {
  return plan_of(job, required_layouts(job), effort);
}

Plan plan_or_offload(const PlannedJob& job, std::vector<Config> layouts,
                     const SearchEffort& effort) {
  Plan plan = plan_of(job, layouts, effort);
  if (plan.fits() || !may_offload(job)) return plan;
  Plan offloaded = plan_of(job, with_offload(std::move(layouts)), effort);
  return offloaded.fits() ? offloaded : plan;
}

std::vector<PlannedLayout> candidate_layouts(const PlannedJob& job, std::vector<Config> layouts,
                                             SearchEffort effort) {
  constexpr std::size_t kMostContenders = 5000;
  effort.most_estimated = kMostContenders;
  return plan_or_offload(job, std::move(layouts), effort).layouts;
}

std::string retry_with_offload(Plan& plan, const PlannedJob& job, const SearchEffort& effort) {
  if (!may_offload(job)) {
    const std::string advice = host_advice(plan, job.hardware);
    return advice.empty() ? more_ranks_advice(job, "") : advice;
  }
  Plan offloaded = plan_of(job, with_offload(layouts_of(job)), effort);
  if (!offloaded.fits()) return more_ranks_advice(job, "") + host_advice(offloaded, job.hardware);
  plan = std::move(offloaded);
  return more_ranks_advice(job, " without offload");
}

std::string more_ranks_advice(const PlannedJob& job, std::string_view but) {
  const Hardware& hardware = job.hardware;
  const auto fit = fit_on_more_ranks(
      job.run.config, job.run.model, job.keys,
      [&](const Config& c, int groups) { return room_bytes(c, hardware, groups); }, true);
  const char* unit = hardware.gpu ? "GPU" : "rank";
  const std::string verdict =
      fmt::format("Nothing fits on {}{}", counted(job.run.config.ranks, unit), but);
  if (!fit) return verdict + ", nor on more; leave more layout options unset, or lower --seq.\n";
  return fmt::format("{0}. {1} {2}s would do: plan again with --ranks {1}, where {3} fits.\n",
                     verdict, fit->config.ranks, unit, flags_of(layout_keys(fit->config)));
}

}  // namespace parorch
