#include "orchestrator/group/step_counter.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/words.hpp"
#include "orchestrator/classify/rank_outcome.hpp"

namespace parorch {
namespace {

/// For a rank that has made no step, and for what follows the last one.
constexpr double kPatienceS = 10;
constexpr double kPatienceSteps = 3;

}  // namespace

bool StepCounter::is_full(const Count& count) const {
  return goal_.duration_s > 0 ? count.timed_ms >= goal_.duration_s * 1e3
                              : count.timed >= goal_.steps;
}

bool StepCounter::count(std::size_t rank, const protocol::Step& step) {
  Count& count = ranks_[rank];
  if (evidence_.finished || is_full(count)) return false;
  ++count.seen;
  if (step.step >= goal_.warmup && step.ms) {
    ++count.timed;
    count.timed_ms += *step.ms;
  }
  last_step_s_ = evidence_.now_s;
  last_step_ms_ = step.ms.value_or(0);
  if (is_full(count)) check_steps();
  return true;
}

void StepCounter::check_steps() {
  const auto full = [&](const auto& entry) { return is_full(entry.second); };
  if (evidence_.finished || std::ranges::none_of(ranks_, full) ||
      std::ranges::any_of(evidence_.ranks, &RankEvidence::failing)) {
    return;
  }
  // Most programs print from one rank, which then speaks for all.
  for (std::size_t rank = 0; goal_.pattern.empty() && rank < evidence_.ranks.size(); ++rank) {
    const auto found = ranks_.find(rank);
    const bool awaited =
        found == ranks_.end() ? evidence_.now_s < last_step_s_ + kPatienceS : !full(*found);
    if (awaited && !evidence_.ranks[rank].exit) return;
  }
  evidence_.finished = true;
}

bool StepCounter::may_end() {
  check_steps();
  if (!evidence_.finished) return false;
  if (!goal_.pattern.empty() || goal_.duration_s > 0) return true;
  const double patience_s = std::max(kPatienceS, kPatienceSteps * last_step_ms_ / 1e3);
  return evidence_.now_s > last_step_s_ + patience_s ||
         std::ranges::all_of(ranks_, [&](const auto& entry) {
           return entry.second.finished || evidence_.ranks.at(entry.first).exit;
         });
}

std::optional<std::string> StepCounter::note() const {
  if (ranks_.empty()) {
    return goal_.pattern.empty()
               ? "measure saw no step of a torch.optim optimizer; it does not reach a Python that "
                 "runs with -I, -E or -S, or in a container, and step_pattern needs only the output"
               : "step_pattern matched no line of the output";
  }
  if (!evidence_.finished) {
    int most = 0;
    for (const auto& [rank, count] : ranks_) most = std::max(most, count.seen);
    return fmt::format(
        "the program ended by itself after {}, before --warmup plus --steps were reached",
        counted(most, "step"));
  }
  std::vector<int> idle;
  for (int rank = 0; goal_.pattern.empty() && rank < std::ssize(evidence_.ranks); ++rank) {
    if (!ranks_.contains(rank)) idle.push_back(rank);
  }
  if (idle.empty()) return std::nullopt;
  return name_ranks(idle) + " made no optimizer step, so only the others were measured";
}

}  // namespace parorch
