#include "common/analysis/breakdown.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "common/analysis/claims.hpp"

namespace parorch {
namespace {

template <class... Kinds>
bool is_one_of(const Op& operation) {
  return (std::holds_alternative<Kinds>(operation) || ...);
}

/// What claims a moment first. Waiting on other stages is the pipeline's bubble. The host comes
/// before the device, because in a CUDA graph a kernel may queue behind the host's work, between
/// its own two clocks.
enum class Claim : std::uint8_t { host, computation, collective, transfer, bubble, none };

Claim claim_of(const Op& operation) {
  if (is_one_of<op::Join>(operation)) return Claim::none;
  if (is_offloaded(operation))
    return is_one_of<op::Copy>(operation) ? Claim::transfer : Claim::host;
  const std::optional<Group> group = group_of(operation);
  if (!group) return Claim::computation;
  return group == Group::pipeline || group == Group::embedding ? Claim::bubble : Claim::collective;
}

/// The time that counts for each instruction.
std::vector<double> claimed_ms(const std::vector<Instruction>& step, std::span<const Span> spans) {
  std::vector<Claimant> claimants(step.size());
  for (std::size_t i = 0; i < step.size(); ++i) {
    if (const Claim claim = claim_of(step[i].op); claim != Claim::none)
      claimants[i] = {spans[i].start_ms, spans[i].end_ms, static_cast<std::uint8_t>(claim)};
  }
  return claimed_times(claimants);
}

struct Tally {
  int calls = 0;
  std::int64_t bytes = 0;
  double total_ms = 0;
  double claimed_ms = 0;
};

/// The whole buffer of a collective, or the message.
std::int64_t payload_bytes(const Op& operation) {
  std::int64_t bytes = 0;
  for_each_operand(operation, [&](const Tensor& t, bool) { bytes = std::max(bytes, t.bytes()); });
  return bytes;
}

double to_microsecond(double ms) { return std::round(ms * 1e3) / 1e3; }

}  // namespace

Category category_of(const Op& operation) {
  if (group_of(operation)) return Category::communication;
  if (is_one_of<op::Matmul, op::GroupedMatmul>(operation)) return Category::matmul;
  if (is_one_of<op::Attention, op::AttentionBackward, op::AttentionSinks,
                op::AttentionSinksBackward, op::AttentionMerge>(operation))
    return Category::attention;
  if (is_one_of<op::Zero, op::Copy, op::CopyMatrix>(operation)) return Category::copy;
  const bool updates =
      is_offloaded(operation) ||
      is_one_of<op::AdamW, op::SumSquares, op::ScoreColumns, op::SelectColumns, op::ListColumns,
                op::CountUpdates, op::KeptAdamW, op::Accumulate>(operation);
  return updates ? Category::optimizer : Category::other_compute;
}

Json break_down(const Program& program, std::span<const Span> spans) {
  const std::vector<double> claimed = claimed_ms(program.step, spans);
  const double step_ms = std::ranges::max(spans, {}, &Span::end_ms).end_ms;
  std::map<Category, double> by_category;
  std::map<std::pair<std::optional<Group>, std::string_view>, Tally> by_kind;
  double busy_ms = 0;
  double bubble_ms = 0;
  double communicating_ms = 0;
  for (std::size_t i = 0; i < spans.size(); ++i) {
    const Op& operation = program.step[i].op;
    const Claim claim = claim_of(operation);
    const bool left_out = program.step[i].when != 0 && spans[i].end_ms <= spans[i].start_ms;
    if (claim == Claim::none || left_out) continue;
    const double own_ms = spans[i].end_ms - spans[i].start_ms;
    Tally& tally = by_kind[{group_of(operation), name_of(operation)}];
    tally = {tally.calls + 1, tally.bytes + payload_bytes(operation), tally.total_ms + own_ms,
             tally.claimed_ms + claimed[i]};
    if (claim == Claim::collective) communicating_ms += own_ms;
    (claim == Claim::bubble ? bubble_ms : busy_ms) += claimed[i];
    if (claim != Claim::bubble) by_category[category_of(operation)] += claimed[i];
  }
  by_category[Category::idle] = std::max(0.0, step_ms - busy_ms);

  Json result = {{"step_ms", to_microsecond(step_ms)}};
  for (std::size_t i = 0; i < kCategoryNames.size(); ++i)
    result["categories_ms"][kCategoryNames.at(i)] =
        to_microsecond(by_category[static_cast<Category>(i)]);
  result["communication_ms"] = {{"total", to_microsecond(communicating_ms)},
                                {"exposed", to_microsecond(by_category[Category::communication])}};
  result["bubble_ms"] = to_microsecond(bubble_ms);
  result["collectives"] = result["operations"] = Json::array();
  for (const auto& [kind, tally] : by_kind) {
    if (kind.first) {
      result["collectives"].push_back({{"collective", kind.second},
                                       {"group", name_of(*kind.first)},
                                       {"calls", tally.calls},
                                       {"bytes", tally.bytes},
                                       {"total_ms", to_microsecond(tally.total_ms)},
                                       {"exposed_ms", to_microsecond(tally.claimed_ms)}});
    } else {
      result["operations"].push_back({{"operation", kind.second},
                                      {"calls", tally.calls},
                                      {"ms", to_microsecond(tally.claimed_ms)}});
    }
  }
  return result;
}

}  // namespace parorch
