#include "orchestrator/cli/tune_job.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/values.hpp"
#include "common/plan/estimate.hpp"
#include "common/plan/measurement.hpp"
#include "orchestrator/cli/models.hpp"
#include "orchestrator/host/cores.hpp"
#include "orchestrator/record/fields.hpp"

namespace parorch {
namespace {

/// The keys of a run, with a command timed by its optimizer steps unless they say otherwise.
Json run_keys(const Arguments& arguments) {
  Json keys = arguments.keys;
  if (arguments.rest.empty()) return keys;
  if (keys.contains("command"))
    throw InputError("give the program once: after --, or as --command");
  keys["command"] = arguments.rest;
  return keys;
}

/// Their defaults would not say what such a command does.
bool is_left_to_the_search(std::string_view key, const Stack& stack) {
  return key == "strategy" || key == "recompute_layers" ||
         (key == "sequence_parallel" && stack.tp_is_sequence_parallel);
}

/// Holds every key of the layout that the command has no placeholder for, so that it could not
/// take.
void hold_unused_keys(PlannedJob& job, const Resolved& run) {
  bool varies = false;
  const Json values = run.config;
  for (const char* key : kPlannedKeys) {
    const bool is_open = !job.keys.contains(key);
    if (is_open && run.uses(key)) {
      varies = true;
    } else if (is_open && !is_left_to_the_search(key, stack_of(run.config))) {
      job.keys[key] = values[key].is_null() ? Json("all") : values[key];
    }
  }
  if (!varies) {
    throw InputError(
        "the command has no placeholder for a layout option, so there is nothing to tune; give it "
        "one such as {tp}, {pp}, {micro_batch} or {strategy}");
  }
}

void add_searched_layouts(TuneJob& tuned, const Json& keys, const Resolved& run,
                          const SearchEffort& effort) {
  PlannedJob& job = tuned.job;
  if (job.has_command) hold_unused_keys(job, run);
  const Stack& stack = stack_of(run.config);
  const bool implies_strategy = job.has_command && !run.uses("strategy");
  const bool shards = stack.shards_by_default;
  if (implies_strategy && shards) {
    job.keys["strategy"] = Json(Config{.strategy = std::ranges::max(stack.strategies)})["strategy"];
    job.run = resolve_defaults(job.keys);
  }
  std::vector<Config> layouts = required_layouts(job);
  if (implies_strategy && !shards)
    std::erase_if(layouts, [](const Config& c) { return c.shards(); });
  // To {recompute?--flag}, selective and full are the same.
  if (job.has_command && !run.passes("recompute") && !keys.contains("recompute"))
    std::erase_if(layouts, [](const Config& c) { return c.recompute == Recompute::selective; });
  if (layouts.empty()) throw InputError("give --strategy: how the command shards its model");
  tuned.layouts = candidate_layouts(job, std::move(layouts), effort);
  if (!run.uses("recompute_layers")) {
    std::erase_if(tuned.layouts, [](const PlannedLayout& layout) {
      return layout.config.recompute_layers.has_value();
    });
  }
  for (const PlannedLayout& layout : tuned.layouts) {
    Json& own = tuned.keys.emplace_back(keys);
    for (const char* key : {"ranks", "nodes", "backend"}) {
      if (job.keys.contains(key)) own[key] = job.keys[key];
    }
    own.update(layout_keys(layout.config));
  }
}

void add_listed_layouts(TuneJob& tuned, const std::vector<RunTask>& tasks, Session& session) {
  const Measurement job{tuned.job.run.config};
  for (const RunTask& task : tasks) {
    const Resolved run = job_on(tuned.job.hardware, without_command(task.run.given)).run;
    if (!job.is_of_job(run.config)) {
      throw InputError(
          "tune compares the layouts of one job, and the sweep's configs differ in model, ranks, "
          "global batch, seq or dtype; choose one with flags such as --model");
    }
    if (const auto problem = layout_problem(run.config, run.model)) {
      session.console.notice("a config is left out: " + *problem);
      continue;
    }
    for (const char* key : kPlannedKeys) {
      // The job's keys came from the first config, and hold only what all have in common.
      if (field(task.run.given, key) == field(tasks.front().run.given, key)) continue;
      tuned.job.keys.erase(key);
      if (!task.run.config.command.empty() && !task.run.command_follows(key)) {
        session.console.notice(
            fmt::format("the configs differ in {0}, and the command has no {{{0}}}; it must read "
                        "that from its config",
                        key));
      }
    }
    const Measurement own{run.config};
    if (std::ranges::any_of(tuned.layouts,
                            [&](const PlannedLayout& other) { return own.is_of(other.config); })) {
      session.console.notice(
          "some configs have the same layout, and only the first of each is tried");
      continue;
    }
    tuned.layouts.push_back(
        {run.config, predict_in_stack(run.config, run.model, tuned.job.hardware)});
    tuned.keys.push_back(task.run.given);
  }
  if (tuned.layouts.empty()) throw InputError("the sweep has no legal layout");
}

}  // namespace

RunTask TuneJob::task(std::size_t layout, const SiteOf& site_of) const {
  Json all = keys[layout];
  if (all.contains("command") && !all.contains("measure") && !all.contains("step_pattern"))
    all["measure"] = true;
  RunTask task = make_task(resolve_defaults(all, site_of(all)));
  task.is_tuned = true;
  return task;
}

int TuneJob::usual_trials() const {
  constexpr int kMostTrials = 8;
  return std::clamp(static_cast<int>(layouts.size()) / 3, 2, kMostTrials);
}

Hardware hardware_to_tune_on(Session& session, const Arguments& arguments) {
  const bool on_cpu =
      arguments.keys.value("backend", Json()) == "cpu" ||
      (arguments.keys.value("backend", Json()).is_null() && session.host.gpus().empty());
  if (arguments.has("--hardware") || !on_cpu) return hardware_to_plan_for(session, arguments);
  constexpr int kAnyRanks = 1 << 15;
  Hardware cpu{.name = "CPU",
               .gpu = false,
               .devices_per_node = kAnyRanks,
               .memory_bytes = host_memory_bytes(),
               .bf16_tflops = 0.05,
               .fp32_tflops = 0.05,
               .memory_gb_per_s = 10,
               .launch_us = 5,
               .contention = 1};
  cpu.inside_node.fill({.latency_us = 100, .gb_per_s = 1.5});
  cpu.between_nodes.fill({.latency_us = 150, .gb_per_s = 1});
  return cpu;
}

TuneJob tune_job(Session& session, const Arguments& arguments, const Hardware& hardware,
                 const SiteOf& site_of) {
  constexpr std::size_t kMostListed = 5000;
  Json keys = run_keys(arguments);
  if (keys.value("backend", Json()).is_null()) keys["backend"] = hardware.gpu ? "cuda" : "cpu";
  std::vector<RunTask> tasks;
  std::string name = "tune";
  if (arguments.has("SWEEP")) {
    SweepFile file = read_sweep_file(arguments.text("SWEEP"));
    name = file.name + "-tune";
    fetch_configs(session, file, keys);
    tasks = expand_sweep(std::move(file), keys, site_of);
    if (tasks.size() > kMostListed)
      throw InputError(fmt::format(
          "the sweep has {} configs, and tune takes {}; without a sweep it searches them all",
          tasks.size(), kMostListed));
    for (RunTask& task : tasks) task.run.given["ranks"] = task.run.config.ranks;
  } else {
    fetch_config(session, keys);
    if (keys.value("ranks", Json()).is_null())
      throw InputError("tune needs --ranks: how many devices to tune for");
  }
  const Resolved run = tasks.empty() ? resolve_defaults(keys, site_of(keys)) : tasks.front().run;
  if (!run.model_problem.empty()) throw InputError(run.model_problem);
  if (!run.uses("model")) {
    throw InputError(
        "tune needs --model, a preset or a Hugging Face id or config.json, to predict which "
        "layouts to try. For any other model, rank the script's settings with a sweep: see parorch "
        "sweep --help");
  }
  announce_model(session, run);
  if (!run.config.step_pattern.empty() && !run.config.measure && run.passes("micro_batch") &&
      !run.passes("microbatches") && !run.passes("global_batch")) {
    session.console.notice(
        "the command gets {micro_batch} but not {microbatches}, so it must accumulate gradients up "
        "to the global batch by itself; otherwise the smallest microbatch wins falsely");
  }
  TuneJob tuned{job_on(hardware, without_command(run.given))};
  tuned.job.has_command = !run.config.command.empty();
  if (tasks.empty()) {
    add_searched_layouts(tuned, keys, run, {.threads = planning_threads(session)});
  } else {
    add_listed_layouts(tuned, tasks, session);
  }
  tuned.name = fmt::format("{}-{}{}", name, run.id.substr(0, 8),
                           arguments.has("--project") ? "-projected" : "");
  return tuned;
}

}  // namespace parorch
