// parorch plan: every layout's memory and time, with nothing started.
#include <fmt/format.h>

#include <algorithm>

#include "common/base/error.hpp"
#include "common/base/terminal.hpp"
#include "common/base/words.hpp"
#include "common/config/stack.hpp"
#include "common/plan/layouts.hpp"
#include "common/plan/tuner.hpp"
#include "orchestrator/cli/plan_files.hpp"
#include "orchestrator/cli/plan_html.hpp"
#include "orchestrator/cli/plan_scaling.hpp"
#include "orchestrator/cli/planning.hpp"
#include "orchestrator/plan/export_files.hpp"
#include "orchestrator/plan/measured.hpp"
#include "orchestrator/plan/tables.hpp"
#include "orchestrator/record/files.hpp"
#include "orchestrator/record/secrets.hpp"

namespace parorch {
namespace {

std::string search_summary(const Plan& plan, const PlannedJob& job, std::size_t shown) {
  const char* more = shown < plan.legal ? "; --all lists every one" : "";
  const bool whole = plan.layouts.size() >= plan.legal;
  std::string text;
  if (job.run.config.stack_profile) {
    text = fmt::format("{} legal layouts, all estimated: {}{} fit{}.\n", plan.legal,
                       !whole && plan.layouts.back().prediction.fits ? "at least " : "",
                       plan.fitting().size(), more);
  } else {
    text = fmt::format("{} legal layouts: {} simulated, {} of those fit{}.\n", plan.legal,
                       whole ? "all" : fmt::format("the {} most promising", plan.layouts.size()),
                       plan.fitting().size(), more);
  }
  return text;
}

/// Links that the job does not use are left out.
std::string hardware_sources(const PlannedJob& job) {
  const int ranks = job.run.config.ranks;
  std::string text;
  for (const auto& [figures, source] : job.hardware.sources) {
    if (figures == "inside_node" && ranks == 1) continue;
    if (figures == "between_nodes" && job.run.config.nodes == 1) continue;
    std::string label = figures;
    std::ranges::replace(label, '_', ' ');
    text += paragraph(fmt::format("{}: {}", label, source), "  ", 2);
  }
  return text.empty() ? "" : "Where the hardware's figures come from:\n" + text;
}

/// The command that follows on a plan: only our own engine runs as it is.
std::string next_command(const PlannedJob& job, const Config& best, const Arguments& arguments) {
  Json keys = without_secrets(job.keys);
  keys.update(layout_keys(best));
  if (!best.stack_profile) return "parorch run " + flags_of(keys);
  std::string command = "parorch explain " + flags_of(keys);
  for (const char* flag : {"--hardware", "--host-memory"}) {
    if (arguments.has(flag))
      command += fmt::format(" {} {}", flag, shell_word(arguments.text(flag)));
  }
  return command;
}

/// `said` is set to what the runs have shown.
Plan corrected_plan(Session& session, const PlannedJob& job, const Arguments& arguments,
                    const SearchEffort& effort, std::string& said) {
  const std::vector<Measurement> runs =
      read_measurements(arguments.all("--measured"), job, session.console.warnings());
  if (runs.empty()) throw InputError("--measured has no run of this stack and backend");
  const std::vector<Config> legal = required_layouts(job);
  const std::vector<PlannedLayout> layouts = candidate_layouts(job, legal, effort);
  const Tuner tuner(layouts, job.run.model, job.hardware, runs, !job.run.config.stack_profile);
  Plan plan{.legal = legal.size()};
  for (std::size_t i = 0; i < layouts.size(); ++i) plan.layouts.push_back(tuner.corrected(i));
  sort_best_first(plan.layouts);
  if (!effort.all && job.run.config.stack_profile)
    plan.layouts.resize(std::min(effort.most_estimated, plan.layouts.size()));
  said = fmt::format("Corrected by {}: {}.\n", counted(runs.size(), "measured run"),
                     tuner.factors_text());
  return plan;
}

int plan_one_size(Session& session, const PlannedJob& job, const Arguments& arguments,
                  const SearchEffort& effort, const std::string& preface) {
  constexpr int kUsualRows = 20;
  const auto top = static_cast<std::size_t>(arguments.count("--top", kUsualRows, 1));
  const TrainingBudget budget = read_budget(arguments);
  std::string advice;
  Plan plan = arguments.has("--measured") ? corrected_plan(session, job, arguments, effort, advice)
                                          : plan_of(job, effort);
  if (!plan.fits() && !arguments.has("--measured")) advice = retry_with_offload(plan, job, effort);
  const std::span<const PlannedLayout> all = plan.layouts;
  const auto best = all.first(std::min(top, all.size()));
  const auto shown = effort.all && !arguments.has("--top") ? all : best;

  std::string text = preface + job_heading(job, all.front().config) +
                     layout_table(shown, job, budget) + search_summary(plan, job, shown.size()) +
                     hardware_sources(job) + advice;
  if (!job.keys.contains("stack")) {
    text +=
        "To plan for your own framework, add --stack fsdp, deepspeed, megatron or torchtitan.\n";
  }
  if (const std::string page = arguments.text("--html"); !page.empty()) {
    replace_file(file_to_write("--html", page),
                 plan_html(plan, job, next_command(job, all.front().config, arguments)));
    text += fmt::format("Page: {}\n", page);
  }
  if (plan.fits()) {
    text += write_plan_files(arguments, job, plan, effort);
    text += fmt::format("Best: {}.\n{}: {}\n", figures_text(all.front(), job, budget),
                        job.run.config.stack_profile ? "For its details" : "Fastest",
                        next_command(job, all.front().config, arguments));
  }
  Records entries;
  if (arguments.has("--json")) {
    for (const PlannedLayout& layout : arguments.has("--top") ? best : all)
      entries.push_back(layout_json(layout, job, budget));
  }
  print_result(arguments, array_text(entries), text);
  if (!plan.fits() && writes_plan_files(arguments))
    throw std::runtime_error("no file is written, since no layout fits");
  return 0;
}

int plan(Session& session, const Arguments& arguments) {
  for (const char* flag : {"--emit", "--emit-deepspeed", "--html"}) {
    if (arguments.has(flag)) file_to_write(flag, arguments.text(flag));
  }
  if (arguments.has("--export")) require_export_folder(arguments.text("--export"));
  const Hardware hardware = hardware_to_plan_for(session, arguments);
  const SearchEffort effort{arguments.has("--all"), planning_threads(session),
                            std::max<std::size_t>(kUsualEstimated, arguments.count("--top", 1, 1))};
  if (!arguments.has("--ranks")) {
    announce_job(session, arguments.keys, hardware);
    return plan_one_size(session, job_on(hardware, arguments.keys), arguments, effort, "");
  }
  if (arguments.has("--measured"))
    throw InputError("--measured corrects a plan for one number of ranks; give --ranks one");
  const bool fewest = lower_case(arguments.text("--ranks")) == "fewest";
  const std::set<int> counts =
      fewest ? std::set{hardware.devices_per_node} : read_rank_list(arguments.text("--ranks"));
  announce_job(session, with_ranks(arguments.keys, *counts.rbegin()), hardware);
  if (!fewest) return plan_scaling(hardware, counts, arguments, effort);
  const int ranks = fewest_ranks_that_fit(hardware, arguments.keys, {false, effort.threads});
  return plan_one_size(session, job_on(hardware, with_ranks(arguments.keys, ranks)), arguments,
                       effort, fmt::format("The fewest ranks that fit safely are {}.\n", ranks));
}

std::vector<Option> plan_options() {
  std::vector<Option> options = prediction_options();
  options.insert(
      options.end(),
      {{"--top", "K", "Only the best K layouts [20 in the table, 5 with --emit]"},
       {"--all", "", "Predict and list every layout, however long it takes"},
       {"--measured", "PATH", "Correct the predictions by real runs: results, or JSON lines"},
       {"--export", "DIR", "Write the best layout as files that its stack launches"},
       {"--html", "FILE", "Write a page with each layout's speed against its memory"},
       {"--emit", "FILE", "Write a sweep file of the best layouts"},
       {"--emit-deepspeed,--deepspeed", "FILE",
        "Write the best layout without tp, pp, cp or ep as a DeepSpeed config"}});
  return options;
}

}  // namespace

Command plan_command() {
  return {"plan",
          "Predict which parallel layouts fit, and which is fastest",
          {{"Which FSDP layouts fit this model on 16 A100s?",
            "parorch plan --model Qwen/Qwen3-8B --gpus 16 --hardware A100 --stack fsdp --seq 4k"},
           {"Write the best one as a DeepSpeed config and a Slurm script",
            "parorch plan --model llama3-8b --gpus 8 --hardware H100 --stack deepspeed --export "
            "launch"},
           {"How few GPUs would do, and how long would the training take?",
            "parorch plan --model llama3-70b --gpus fewest --hardware H100 --stack megatron --seq "
            "4k --train-tokens 100B"}},
          "planning.md",
          plan_options(),
          true,
          plan,
          Rest::nothing,
          {.without_topics = {KeyTopic::script, KeyTopic::processes},
           .without = {"duration", "repeat", "copies", "graph", "fault"},
           .defaults = {{"ranks", "must be given; also a list such as 8,16,32, or fewest"},
                        {"backend", "the hardware's"},
                        {"nodes", "as many as the profile needs"},
                        {"strategy", "searched"},
                        {"tp", "searched"},
                        {"pp", "searched"},
                        {"cp", "searched, down to 4096 tokens a rank"},
                        {"ep", "searched"},
                        {"shard_ranks", "all, and a node's"},
                        {"recompute_layers", "all, and just enough to fit"},
                        {"pipeline_schedule", "searched"},
                        {"micro_batch", "searched"},
                        {"recompute", "searched"},
                        {"sequence_parallel", "searched"},
                        {"virtual_stages", "searched"},
                        {"grad_dtype",
                         "the same for all: the stack's, or fp32 above a global batch of 8"}},
           .note = "A layout option that you give is held fixed, and the others are searched. "
                   "Steps, the optimizer and the data go into exported files."},
          "",
          nullptr,
          true};
}

}  // namespace parorch
