#include "orchestrator/report/trials.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "common/base/error.hpp"
#include "common/base/text_file.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "orchestrator/record/files.hpp"
#include "orchestrator/record/table.hpp"
#include "orchestrator/report/chart.hpp"

namespace parorch::report {
namespace {

constexpr const char* kTrialsFile = "trials.csv";
constexpr const char* kTrialsHeading = "id,predicted_step_ms";

struct TrialOutcome {
  const RankingGroup* group;
  const Block* block;
  const Entry* entry;
  const TrainingRecord* record;
};
using TrialOutcomes = std::map<std::string, TrialOutcome>;

/// By id, the latest run.
TrialOutcomes latest_outcomes(const std::vector<RankingGroup>& groups) {
  TrialOutcomes outcomes;
  for (const RankingGroup& group : groups) {
    for (const Block& block : group.blocks) {
      for (const Entry& entry : block.entries) {
        for (const TrainingRecord* record : entry.records) {
          const TrialOutcome outcome{&group, &block, &entry, record};
          TrialOutcome& kept = outcomes.emplace(record->id.text(), outcome).first->second;
          if (kept.record->started.text() < record->started.text()) kept = outcome;
        }
      }
    }
  }
  return outcomes;
}

std::string trials_chart(const Tune& tune, const TrialOutcomes& outcomes) {
  Facet facet{.unit = "ms a step; shorter is faster"};
  const TrialOutcome* shown = nullptr;
  std::optional<std::size_t> fastest;
  for (std::size_t i = 0; i < tune.size(); ++i) {
    const auto found = outcomes.find(tune[i].id);
    if (found == outcomes.end()) continue;
    const auto& [group, block, entry, record] = found->second;
    const double ms =
        record->status == Status::ok ? record->step_ms->median.number().value_or(0) : 0;
    if (ms > 0 && (!fastest || ms < facet.bars[*fastest].parts[1])) {
      fastest = facet.bars.size();
      shown = &found->second;
    }
    if (shown == nullptr) shown = &found->second;
    Bar& bar = facet.bars.emplace_back(Bar{fmt::format("{}. {}", i + 1, entry->name), {0, ms}});
    if (ms > 0) {
      bar.limit = tune[i].predicted_ms;
      bar.text = format_figure(ms);
    } else {
      bar.failure = record->status == Status::ok ? "no step time" : entry->outcome();
    }
  }
  if (shown == nullptr) return "";
  if (fastest) std::ranges::reverse(facet.bars[*fastest].parts);
  facet.title = shown->block->model;
  return bar_chart(
      {"Trials, in the order in which they ran",
       fmt::format("{}, {}. {}", shown->group->title(), shown->block->work, shown->group->caveat)},
      {{"fastest", Colour::blue}, {"slower", Colour::grey}}, {facet}, "predicted before the trial");
}

}  // namespace

void write_trials(const std::filesystem::path& folder, const Tune& tune) {
  std::string text = std::string(kTrialsHeading) + '\n';
  for (const Trial& trial : tune) text += fmt::format("{},{:.6g}\n", trial.id, trial.predicted_ms);
  replace_file(folder / kTrialsFile, text);
}

Tune read_trials(const std::filesystem::path& folder) {
  constexpr std::int64_t kMostBytes = 1 << 24;
  const std::filesystem::path path = folder / kTrialsFile;
  if (!has_contents(path)) return {};
  std::string text = read_text_file(path, kMostBytes);
  std::erase(text, '\r');
  const std::vector<std::string> lines = split(text, '\n');
  if (lines.empty() || lines.front() != kTrialsHeading) return {};  // The user's own file.
  Tune tune;
  for (std::size_t i = 1; i < lines.size(); ++i) {
    const std::size_t comma = lines[i].find(',');
    const std::string ms = comma == std::string::npos ? "" : lines[i].substr(comma + 1);
    tune.push_back({lines[i].substr(0, comma),
                    at_place(fmt::format("{}: the time of trial {}", path.string(), i),
                             [&] { return read_number(ms, 0); })});
  }
  return tune;
}

std::vector<Figure> trial_figures(const std::vector<Tune>& tunes,
                                  const std::vector<RankingGroup>& groups) {
  if (tunes.empty()) return {};
  const TrialOutcomes outcomes = latest_outcomes(groups);
  std::vector<Figure> figures;
  for (const Tune& tune : tunes) {
    if (std::string svg = trials_chart(tune, outcomes); !svg.empty())
      figures.push_back({"trials", std::move(svg)});
  }
  return figures;
}

}  // namespace parorch::report
