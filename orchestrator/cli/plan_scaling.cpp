#include "orchestrator/cli/plan_scaling.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "common/base/error.hpp"
#include "common/base/words.hpp"
#include "common/config/stack.hpp"
#include "common/plan/layouts.hpp"
#include "orchestrator/cli/plan_files.hpp"
#include "orchestrator/plan/tables.hpp"
#include "orchestrator/record/files.hpp"

namespace parorch {

Json with_ranks(Json keys, int ranks) {
  keys["ranks"] = ranks;
  return keys;
}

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
    if (!layouts.empty()) problem = "leave more layout options unset, or lower --seq";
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
  if (writes_plan_files(arguments) || arguments.has("--html"))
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
    if (!fewest && plan.layouts.front().prediction.fits_safely()) fewest = job.run.config.ranks;
    for (const PlannedLayout& layout :
         std::span(plan.layouts).first(std::min(top, plan.layouts.size())))
      entries.push_back(layout_json(layout, job, budget));
  }
  if (entries.empty()) throw InputError(notes.substr(0, notes.size() - 2));
  const Resolved& run = rows.front().job.run;
  const std::string text = fmt::format(
      "{} on {} in {}, seq {}: the best layout for each number of ranks; times are "
      "predicted\n{}{}{}\n",
      run.model.name, hardware.name, engine_of(run.config), run.config.seq,
      scaling_table(rows, budget), notes,
      fewest ? fmt::format("Of these, the fewest ranks that fit safely are {}.", *fewest)
             : "None of these fits safely; --ranks fewest finds how many do.");
  print_result(arguments, array_text(entries), text);
  return 0;
}

}  // namespace parorch
