#include "orchestrator/report/breakdown.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <span>

#include "common/analysis/category.hpp"
#include "orchestrator/record/table.hpp"

namespace parorch::report {
namespace {

struct StepPart {
  const char* name;
  bool computes_layers = false;
};

constexpr std::array<StepPart, kCategoryNames.size()> kProfiledParts = {
    {{"matmuls", true},
     {"attention", true},
     {"the optimizer"},
     {"other computation", true},
     {"exposed communication"},
     {"copies"},
     {"idling"}}};
constexpr std::array<StepPart, 3> kProjectedParts = {{{"computation", true},
                                                      {"exposed communication (modelled)"},
                                                      {"the pipeline bubble (modelled)"}}};

double sum_of(const std::vector<double>& parts) {
  return std::accumulate(parts.begin(), parts.end(), 0.0);
}

bool recomputes(const TrainingRecord& record) {
  const Json& recompute = field(record.config, "recompute");
  return recompute == "full" || recompute == "selective";
}

/// Empty unless both have a breakdown in which the winner is ahead, as it is in the timed steps.
std::string largest_saving(const Entry& winner, const Entry& rival) {
  const std::vector<double> own = step_parts_ms(winner.record());
  const std::vector<double> other = step_parts_ms(rival.record());
  if (own.size() != other.size() || !(sum_of(own) > 0) || !(sum_of(other) > sum_of(own))) return "";
  std::size_t most = 0;
  for (std::size_t i = 1; i < own.size(); ++i) {
    if (other[i] - own[i] > other[most] - own[most]) most = i;
  }
  const bool projected = own.size() == kProjectedParts.size();
  const StepPart& part = projected ? kProjectedParts.at(most) : kProfiledParts.at(most);
  const bool by_recompute =
      part.computes_layers && recomputes(rival.record()) && !recomputes(winner.record());
  return fmt::format("{} beats {}{} chiefly by spending less time on {}: {} ms against {} in {}.",
                     winner.name, rival.name, by_recompute ? ", which recomputes activations," : "",
                     part.name, format_figure(own[most]), format_figure(other[most]),
                     projected ? "a projected step" : "one profiled step");
}

}  // namespace

std::vector<double> step_parts_ms(const TrainingRecord& record) {
  if (const auto exposed = record.projection->exposed_communication_ms.number()) {
    const double bubble = record.projection->bubble_ms.number().value_or(0);
    const double step = record.step_ms->median.number().value_or(0);
    return {std::max(0.0, step - *exposed - bubble), *exposed, bubble};
  }
  std::vector<double> parts;
  for (const char* category : kCategoryNames) {
    double sum = 0;
    int ranks = 0;
    for (const Json& rank : *record.breakdown) {
      const auto ms = number_field(field(rank, "categories_ms"), category);
      sum += ms.value_or(0);
      ranks += ms ? 1 : 0;
    }
    parts.push_back(sum / std::max(ranks, 1));
  }
  return parts;
}

std::string why_fastest(const Block& block) {
  if (!block.has_speed() || block.entries.size() < 2) return "";
  const Entry* winner = block.winner();
  if (winner == nullptr)
    return "No winner is certain: pass the script {micro_batch} and {microbatches}.";
  const auto rivals = std::span(block.entries).subspan(1);
  const Entry& rival = rivals.front();
  if (!rival.speed) {
    const bool all_oom = std::ranges::all_of(
        rivals, [](const Entry& entry) { return entry.record().status == Status::oom; });
    return fmt::format("{} wins because no other layout {}.", winner->name,
                       all_oom ? "fits in memory" : "gave a speed");
  }
  if (winner->tie) {
    // Of the others, the fastest that is clearly slower.
    const auto slower = std::ranges::find(rivals, false, &Entry::tie);
    const std::string saving =
        slower != rivals.end() && slower->speed ? largest_saving(*winner, *slower) : "";
    return "The lead is within the noise, so --repeat 5 may change the order." +
           (saving.empty() ? "" : " " + saving);
  }
  const double ranks = winner->record().num_gpus.number().value_or(0);
  if (const double fewer = rival.record().num_gpus.number().value_or(ranks); fewer < ranks) {
    return fmt::format("{} beats {} with more ranks for the same batch: {} against {}.",
                       winner->name, rival.name, ranks, fewer);
  }
  if (std::string saving = largest_saving(*winner, rival); !saving.empty()) return saving;
  return fmt::format(
      "The records have no breakdown of the step. To see why {} wins, give parorch compare a "
      "profiler trace of it and one of the runner-up.",
      winner->name);
}

}  // namespace parorch::report
