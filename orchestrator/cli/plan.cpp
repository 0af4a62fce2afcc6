// parorch plan: every layout's memory and time, with nothing started.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <set>

#include "common/base/error.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/config/stack.hpp"
#include "common/plan/layouts.hpp"
#include "common/plan/tuner.hpp"
#include "orchestrator/cli/plan_html.hpp"
#include "orchestrator/cli/planning.hpp"
#include "orchestrator/plan/export.hpp"
#include "orchestrator/plan/export_files.hpp"
#include "orchestrator/plan/measured.hpp"
#include "orchestrator/plan/tables.hpp"
#include "orchestrator/record/files.hpp"
#include "orchestrator/record/secrets.hpp"

namespace parorch {
namespace {

constexpr std::array kFileOptions = {"--export", "--emit", "--emit-deepspeed"};

bool writes_files(const Arguments& arguments) {
  return std::ranges::any_of(kFileOptions, [&](const char* name) { return arguments.has(name); });
}

Json with_ranks(Json keys, int ranks) {
  keys["ranks"] = ranks;
  return keys;
}

/// The best of the layouts that a DeepSpeed config can express, which the whole plan may have
/// passed over.
std::vector<PlannedLayout> plan_for_deepspeed(const PlannedJob& job, const SearchEffort& effort) {
  std::vector<Config> layouts = layouts_of(job);
  std::erase_if(layouts, [](const Config& c) {
    return c.tp * c.pp * c.ep * c.cp > 1 || c.shard_group_size() < c.dp_cp();
  });
  if (layouts.empty()) return {};
  const Plan plan = plan_or_offload(job, std::move(layouts), effort);
  return plan.fits() ? std::vector{plan.layouts.front()} : std::vector<PlannedLayout>();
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

/// Returns what to say of the files.
std::string write_files(const Arguments& arguments, const PlannedJob& job, const Plan& plan,
                        const SearchEffort& effort) {
  constexpr int kUsualEmitted = 5;
  std::string text;
  if (const std::string path = arguments.text("--emit-deepspeed"); !path.empty())
    text += write_deepspeed_config(path, plan_for_deepspeed(job, effort));
  if (arguments.has("--export")) text += export_best(arguments.text("--export"), plan, job);
  if (const std::string path = arguments.text("--emit"); !path.empty()) {
    const auto count =
        std::min<std::size_t>(plan.fitting().size(), arguments.count("--top", kUsualEmitted, 1));
    text += write_sweep(path, job.keys, plan.fitting().first(count));
  }
  return text;
}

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
  for (const auto& [figures, source] : job.hardware.sources)
    text += fmt::format("  {}: {}\n", figures, source);
  return text;
}

/// The command that follows on a plan: only our own engine runs as it is.
std::string next_command(const PlannedJob& job, const Config& best, const Arguments& arguments) {
  Json keys = without_secrets(job.keys);
  keys.update(layout_keys(best));
  if (!best.stack_profile) return "parorch run " + flags_of(keys);
  const std::string hardware =
      arguments.has("--hardware") ? " --hardware " + shell_word(arguments.text("--hardware")) : "";
  return "parorch explain " + flags_of(keys) + hardware;
}

/// `said` is set to what the runs have shown.
Plan corrected_plan(Session& session, const PlannedJob& job, const Arguments& arguments,
                    const SearchEffort& effort, std::string& said) {
  const std::vector<Measurement> runs =
      read_measurements(arguments.all("--measured"), job, session.console.warnings());
  if (runs.empty()) throw InputError("--measured has no run of this stack and backend");
  const std::vector<Config> legal = required_layouts(job);
  const std::vector<PlannedLayout> layouts = contenders(job, legal, effort);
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
  if (!plan.fits() && !arguments.has("--measured")) advice = rescue(plan, job, effort);
  const std::span<const PlannedLayout> all = plan.layouts;
  const auto best = all.first(std::min(top, all.size()));
  const auto shown = effort.all && !arguments.has("--top") ? all : best;

  std::string text = preface + job_heading(job, all.front().config) +
                     layout_table(shown, job, budget) + search_summary(plan, job, shown.size()) +
                     advice;
  if (const std::string page = arguments.text("--html"); !page.empty()) {
    replace_file(file_to_write("--html", page),
                 plan_html(plan, job, next_command(job, all.front().config, arguments)));
    text += fmt::format("Page: {}\n", page);
  }
  if (plan.fits()) {
    text += write_files(arguments, job, plan, effort);
    text += fmt::format("Best: {}.\nFastest: {}\n", figures_text(all.front(), job, budget),
                        next_command(job, all.front().config, arguments));
  }
  Records entries;
  if (arguments.has("--json")) {
    for (const PlannedLayout& layout : arguments.has("--top") ? best : all)
      entries.push_back(layout_json(layout, job, budget));
  }
  print_result(arguments, array_text(entries), text);
  if (!plan.fits() && writes_files(arguments))
    throw std::runtime_error("no file is written, since no layout fits");
  return 0;
}

/// Among 1, 2, 4 and so on up to a node, and then whole nodes: each count up to 8, and beyond that
/// the powers of two and the counts halfway between.
int fewest_ranks_that_fit(const Hardware& hardware, const Json& keys, const SearchEffort& effort) {
  constexpr int kMostPlannedRanks = 16384;
  const int node = hardware.devices_per_node;
  std::optional<std::string> problem;
  Config held;
  from_json(keys, held);
  const std::int64_t unit = fewest_ranks(held);
  for (int ranks = 1; round_up(ranks, unit) <= kMostPlannedRanks;) {
    ranks = static_cast<int>(round_up(ranks, unit));
    const PlannedJob job = job_on(hardware, with_ranks(keys, ranks));
    const std::vector<Config> layouts = layouts_of(job);
    if (!layouts.empty() && plan_of(job, layouts, effort).layouts.front().prediction.fits_safely())
      return ranks;
    if (!layouts.empty()) problem = "hold fewer keys fixed, or lower --seq";
    if (!problem && ranks >= kMostPlannedRanks / 2)
      problem = layout_problem(job.run.config, job.run.model);
    const auto nodes = static_cast<unsigned>(ranks / node);
    ranks = ranks < node
                ? std::min(2 * ranks, node)
                : ranks + node * static_cast<int>(nodes < 8 ? 1 : std::bit_floor(nodes) / 2);
  }
  throw InputError(fmt::format("nothing fits on up to {} ranks; {}", kMostPlannedRanks,
                               problem.value_or("the keys rule each other out")));
}

std::set<int> read_rank_list(const std::string& text) {
  constexpr std::size_t kMostCounts = 32;
  std::set<int> counts;
  std::string words = text;
  std::ranges::replace_if(
      words, [](char c) { return c == ' ' || c == '[' || c == ']'; }, ',');
  for (const std::string& word : split(words, ',')) {
    const Json count = normalize_keys({{"ranks", word}}).at("ranks");
    if (count.is_null()) throw InputError("--ranks lists counts, such as 8,16,32, not " + word);
    counts.insert(count.get<int>());
  }
  if (counts.empty() || counts.size() > kMostCounts)
    throw InputError(fmt::format("--ranks must list 1 to {} counts, such as 8,16,32", kMostCounts));
  return counts;
}

int plan_scaling(const Hardware& hardware, const std::set<int>& counts, const Arguments& arguments,
                 const SearchEffort& effort) {
  if (writes_files(arguments) || arguments.has("--html"))
    throw InputError("files are written for one number of ranks; give --ranks one of them");
  const TrainingBudget budget = read_budget(arguments);
  const auto top = static_cast<std::size_t>(arguments.count("--top", 1, 1));
  std::vector<ScalingRow> rows;
  std::vector<std::vector<Config>> layouts;
  bool in_fp32 = false;
  for (const int ranks : counts) {
    rows.push_back({job_on(hardware, with_ranks(arguments.keys, ranks))});
    layouts.push_back(layouts_of(rows.back().job));
    in_fp32 = in_fp32 || std::ranges::count(layouts.back(), DType::fp32, &Config::grad_dtype) > 0;
  }
  Records entries;
  std::string notes;
  std::optional<int> fewest;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const PlannedJob& job = rows[i].job;
    if (layouts[i].empty()) {
      notes += fmt::format(
          "No layout on {} ranks: {}.\n", job.run.config.ranks,
          layout_problem(job.run.config, job.run.model).value_or("the keys rule each other out"));
      continue;
    }
    for (Config& layout : layouts[i]) layout.grad_dtype = in_fp32 ? DType::fp32 : layout.grad_dtype;
    const Plan plan = plan_or_offload(job, std::move(layouts[i]), effort);
    rows[i].best = plan.layouts.front();
    if (!fewest && plan.fits()) fewest = job.run.config.ranks;
    for (const PlannedLayout& layout :
         std::span(plan.layouts).first(std::min(top, plan.layouts.size())))
      entries.push_back(layout_json(layout, job, budget));
  }
  if (entries.empty()) throw InputError(notes.substr(0, notes.size() - 2));
  const Resolved& run = rows.front().job.run;
  const std::string text = fmt::format(
      "{} on {}{}, seq {}: the best layout for each number of ranks; times are predicted\n{}{}{}\n",
      run.model.name, hardware.name,
      run.config.stack_profile ? " in " + run.config.stack_profile->name : "", run.config.seq,
      scaling_table(rows, budget), notes,
      fewest ? fmt::format("Of these, the fewest ranks that fit are {}. scaling is a rank's tokens "
                           "a second, over that there.",
                           *fewest)
             : "None of these fits; --ranks fewest finds how many do.");
  print_result(arguments, array_text(entries), text);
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
        "Write the best layout without tp, pp or ep as a DeepSpeed config"}});
  return options;
}

}  // namespace

Command plan_command() {
  return {"plan",
          "List the layouts of a config, whether each fits and how fast it should be; runs nothing",
          "parorch plan --model 6.7B --ranks 4 --hardware A40",
          plan_options(),
          true,
          plan,
          Rest::nothing,
          {.without = {kKeysOfCommands.begin(), kKeysOfCommands.end()},
           .defaults = {{"ranks", "must be given; also a list such as 8,16,32, or fewest"},
                        {"backend", "the profile's"},
                        {"nodes", "as many as the profile needs"},
                        {"strategy", "each"},
                        {"tp", "each"},
                        {"pp", "each"},
                        {"cp", "each that leaves a rank 4096 tokens"},
                        {"ep", "each"},
                        {"shard_ranks", "all, and a node's"},
                        {"recompute_layers", "all, and just enough to fit"},
                        {"pipeline_schedule", "each"},
                        {"micro_batch", "each"},
                        {"recompute", "each"},
                        {"sequence_parallel", "each"},
                        {"virtual_stages", "each"},
                        {"grad_dtype",
                         "the same for all: the stack's, or fp32 above a global batch of 8"}}},
          "",
          nullptr,
          true};
}

}  // namespace parorch
