#include "orchestrator/compare/comparison.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>

#include "orchestrator/compare/names.hpp"
#include "orchestrator/compare/phrases.hpp"

namespace parorch::compare {
namespace {

/// A difference below this part of the total is no finding, however steady the samples.
constexpr double kLeastShare = 0.02;

/// A table has no timeline, so beside one a trace gives up its own.
void sum_up_like_table(Profile& trace, const Profile& table) {
  if (trace.on_gpu != table.on_gpu || !trace.on_gpu) return;
  trace.total_ms = 0;
  for (RankTimes& rank : trace.ranks) {
    rank[Category::idle] = {};
    for (CategoryTime& part : rank.parts) {
      part.ms = 0;
      for (auto& item : part.kernels) part.ms += item.second.ms = item.second.own_ms;
      for (auto& item : part.operators) item.second.ms = item.second.own_ms;
    }
    trace.total_ms += rank.sum_ms() / static_cast<double>(trace.ranks.size());
  }
  trace.clock = table.clock;
  trace.notes.emplace_back("beside a table, only the sum of its kernels' times is compared");
}

/// What a table's steps last beyond their kernels is at least idle.
void add_idle_to_table(Profile& table) {
  const double idle_ms = std::max(0.0, *table.wall_ms - table.total_ms);
  for (RankTimes& rank : table.ranks) {
    CategoryTime& idle = rank[Category::idle];
    idle.ms = idle_ms;
    const double loading_ms = std::min(idle_ms, table.loader_ms);
    if (loading_ms > 0) idle.kernels[kLoader] = {0, loading_ms, loading_ms};
  }
  table.total_ms += idle_ms;
  table.clock = "of GPU time and idle";
}

double own_ms(const RankTimes& rank) {
  return rank.sum_ms() - rank[Category::communication].ms - rank.bubble_ms;
}

/// The places of the ranks whose own work, waiting aside, grew more than their peers'.
std::vector<std::size_t> stragglers(const Profile& slow, const Profile& fast, double gap_ms) {
  const auto same_rank = [](const RankTimes& a, const RankTimes& b) { return a.rank == b.rank; };
  if (slow.ranks.size() < 2 || !std::ranges::equal(slow.ranks, fast.ranks, same_rank)) return {};
  std::vector<double> growth;
  double busiest_ms = 0;
  for (std::size_t i = 0; i < slow.ranks.size(); ++i) {
    if (own_ms(fast.ranks[i]) <= 0) return {};
    growth.push_back(own_ms(slow.ranks[i]) / own_ms(fast.ranks[i]));
    busiest_ms = std::max(busiest_ms, own_ms(slow.ranks[i]));
  }
  std::vector<double> sorted = growth;
  std::ranges::sort(sorted);
  const double usual = sorted[(sorted.size() - 1) / 4];
  const double least = slow.on_gpu ? 1.08 : 1.3;  // A host's scheduler is the noisier.
  std::vector<std::size_t> found;
  for (std::size_t i = 0; i < growth.size(); ++i) {
    const double ms = own_ms(slow.ranks[i]);
    const double excess_ms = ms - usual * own_ms(fast.ranks[i]);
    if (growth[i] > least * usual && excess_ms >= 0.4 * gap_ms && ms >= 0.7 * busiest_ms)
      found.push_back(i);
  }
  return found;
}

/// Of the ranks at `places`, or else of all.
RankTimes mean_times(const Profile& profile, std::vector<std::size_t> places) {
  if (places.empty()) {
    places.resize(profile.ranks.size());
    std::iota(places.begin(), places.end(), 0);
  }
  const double weight = 1 / static_cast<double>(places.size());
  RankTimes mean;
  for (const std::size_t place : places) {
    for (std::size_t i = 0; i < mean.parts.size(); ++i) {
      const CategoryTime& own = profile.ranks[place].parts.at(i);
      CategoryTime& part = mean.parts.at(i);
      part.ms += weight * own.ms;
      for (const auto& [name, tally] : own.kernels) part.kernels[name].add(tally, weight);
      for (const auto& [name, tally] : own.operators) part.operators[name].add(tally, weight);
    }
  }
  return mean;
}

/// A cut name stands for all that start with it, on both sides.
std::vector<Change> changes_of(const Tallies& a, const Tallies& b, double direction) {
  std::vector<std::string> stems;
  for (const Tallies* side : {&a, &b}) {
    for (const auto& item : *side) {
      const std::string& name = item.first;
      if (name.size() > 3 && name.ends_with("..."))
        stems.push_back(name.substr(0, name.size() - 3));
    }
  }
  std::ranges::sort(stems, {}, &std::string::size);
  std::map<std::string, Change> by_name;
  const auto add = [&](const Tallies& side, std::optional<Tally> Change::*member) {
    for (const auto& item : side) {
      const auto stem = std::ranges::find_if(
          stems, [&](const std::string& start) { return item.first.starts_with(start); });
      const std::string name = stem == stems.end() ? item.first : *stem + "...";
      Change& change = by_name.try_emplace(name, Change{name}).first->second;
      if (!(change.*member)) change.*member = Tally();
      (change.*member)->add(item.second);
    }
  };
  add(a, &Change::a);
  add(b, &Change::b);
  std::vector<Change> changes;
  for (auto& item : by_name) changes.push_back(std::move(item.second));
  std::ranges::stable_sort(changes, std::greater(),
                           [&](const Change& change) { return direction * change.delta_ms(); });
  return changes;
}

/// How much of the cause, of 1, is in items that both sides have.
double matched_share(const Cause& cause, const std::vector<Change>& changes) {
  double ms = 0;
  for (const Change& change : changes) ms += change.matched() ? change.delta_ms() : 0;
  return cause.delta_ms() == 0 ? 1 : ms / cause.delta_ms();
}

Cause cause_of(Category category, const CategoryTime& a, const CategoryTime& b) {
  Cause cause{category, a.ms, b.ms};
  const double direction = cause.delta_ms() < 0 ? -1 : 1;
  cause.kernels = changes_of(a.kernels, b.kernels, direction);
  cause.operators = changes_of(a.operators, b.operators, direction);
  const double by_kernel = matched_share(cause, cause.kernels);
  cause.by_operator =
      !cause.operators.empty() &&
      (cause.kernels.empty() || (category != Category::communication && by_kernel < 0.7 &&
                                 matched_share(cause, cause.operators) > by_kernel));
  return cause;
}

double noise_of(const Comparison& comparison) {
  const Profile& a = comparison.a;
  const Profile& b = comparison.b;
  return std::max(kLeastShare, comparison.b_is_slower() ? a.noise_above + b.noise_below
                                                        : a.noise_below + b.noise_above);
}

void judge_totals(Comparison& comparison) {
  const Profile& a = comparison.a;
  const Profile& b = comparison.b;
  if (a.work > 0 && b.work > 0) comparison.work_ratio = b.work / a.work;
  comparison.change = b.total_ms / (a.total_ms * comparison.work_ratio) - 1;
  // As a part of the longer time, so that A and B may change places.
  const double ratio = 1 + comparison.change;
  comparison.tie = 1 - std::min(ratio, 1 / ratio) <= noise_of(comparison);
}

void judge_causes(Comparison& comparison) {
  const Profile& a = comparison.a;
  const Profile& b = comparison.b;
  const double shorter_ms = std::min(a.total_ms, b.total_ms);
  const double least_ms = kLeastShare * std::max(shorter_ms, std::abs(b.total_ms - a.total_ms));
  // A record's breakdown is of one step, so it is no steadier than the steps are.
  const bool sampled = a.source == Source::record;
  if (sampled && comparison.tie && comparison.work_ratio == 1) return;
  for (Cause& cause : comparison.categories) {
    const double size_ms = std::abs(cause.delta_ms());
    const double noise_ms = noise_of(comparison) * std::min(cause.a_ms, cause.b_ms);
    cause.counts = size_ms > std::max(least_ms, noise_ms);
    const Profile& lower = cause.delta_ms() > 0 ? a : b;
    const double unlisted_ms = (1 - explained(lower)) * lower.total_ms;
    if (!cause.counts || lower.source != Source::table || size_ms > unlisted_ms ||
        cause.category == Category::idle || matched_share(cause, cause.items()) >= 0.5)
      continue;
    cause.counts = false;
    comparison.notes.push_back(fmt::format(
        "{} shows {} less in {}, which may only be among the rows that its table leaves out",
        name_of(cause.category), format_time(size_ms), &lower == &a ? "A" : "B"));
  }
}

void judge_items(Comparison& comparison) {
  const Profile& a = comparison.a;
  const Profile& b = comparison.b;
  const double noise =
      std::max(kLeastShare, std::max(a.noise_above + b.noise_below, a.noise_below + b.noise_above));
  comparison.change = -1;
  comparison.tie = true;
  for (Cause& cause : comparison.categories) {
    for (const Change& item : cause.kernels) {
      if (!item.matched() || item.a->ms <= 0 || item.b->ms <= 0) continue;
      const double ratio = item.b->ms / item.a->ms;
      comparison.change = std::max(comparison.change, ratio - 1);
      cause.counts = cause.counts || 1 - std::min(ratio, 1 / ratio) > noise;
    }
    comparison.tie = comparison.tie && !cause.counts;
  }
}

const Fact* fact_named(const Profile& profile, const std::string& name) {
  const auto found = std::ranges::find(profile.facts, name, &Fact::name);
  return found == profile.facts.end() ? nullptr : &*found;
}

bool differ(const Fact& a, const Fact& b) {
  if (a.tolerance == 0) return a.value != b.value;
  const double first = std::strtod(a.value.c_str(), nullptr);
  const double second = std::strtod(b.value.c_str(), nullptr);
  return std::abs(first - second) > a.tolerance * std::max(first, second);
}

void find_differences(Comparison& comparison) {
  const Profile& a = comparison.a;
  const Profile& b = comparison.b;
  std::vector<Difference>& found = comparison.differences;
  const auto unset = [](const Fact& fact) { return Fact{fact.topic, fact.name, "unset"}; };
  for (const Fact& fact : a.facts) {
    const Fact* other = fact_named(b, fact.name);
    // With the same kernels, another precision has only come to take longest.
    if (fact.name == kPrecisionFact && a.typed_matmuls == b.typed_matmuls) continue;
    if (other != nullptr && differ(fact, *other)) found.push_back({fact, *other});
    if (other == nullptr && fact.unset_if_absent) found.push_back({fact, unset(fact)});
  }
  for (const Fact& fact : b.facts) {
    if (fact.unset_if_absent && fact_named(a, fact.name) == nullptr)
      found.push_back({unset(fact), fact});
  }
  const auto add = [&](const char* name, const std::string& first, const std::string& second) {
    found.push_back({{Topic::device, name, first}, {Topic::device, name, second}});
  };
  if (a.on_gpu != b.on_gpu)
    add("times of", a.on_gpu ? "a GPU" : "a CPU", b.on_gpu ? "a GPU" : "a CPU");

  const Fact* gpu_a = fact_named(a, "GPU");
  const Fact* gpu_b = fact_named(b, "GPU");
  const bool same_gpu = gpu_a != nullptr && gpu_b != nullptr && gpu_a->value == gpu_b->value;
  const auto [older, newer] = std::minmax(a.generations.least, b.generations.least);
  if (a.generations.most < newer || b.generations.most < newer) {
    if (!same_gpu && older > 0)
      add(kGenerationFact, generation_name(a.generations), generation_name(b.generations));
  } else if (older > 0 && older / 10 != newer / 10 && (gpu_a == nullptr || gpu_b == nullptr)) {
    comparison.notes.push_back(fmt::format(
        "{}'s kernels are named sm{}, but later cards run those too, so the names prove nothing",
        a.generations.least == older ? "A" : "B", older));
  }
  std::ranges::stable_sort(found, {}, [](const Difference& one) { return one.a.topic; });
}

void note_unknown_kernels(Profile& profile) {
  const auto& kernels = profile.unknown_kernel_ms;
  if (kernels.empty()) return;
  double ms = 0;
  for (const auto& item : kernels) ms += item.second / static_cast<double>(profile.ranks.size());
  const auto longest =
      std::ranges::max_element(kernels, {}, [](auto& item) { return item.second; });
  profile.notes.push_back(
      fmt::format("{} of its kernels, with {}, cannot be classified by name and count as "
                  "other_compute unless an operator tells more; the longest: {}",
                  kernels.size(), format_time(ms), short_name(longest->first)));
}

void add_notes(Comparison& comparison) {
  note_unknown_kernels(comparison.a);
  note_unknown_kernels(comparison.b);
  std::vector<std::string>& notes = comparison.notes;
  for (const auto& [a, b] : comparison.differences)
    notes.push_back(fmt::format("{}: {} in A, {} in B", a.name, a.value, b.value));
  const std::vector<std::string>& of_a = comparison.a.notes;
  const std::vector<std::string>& of_b = comparison.b.notes;
  for (const std::string& note : of_a)
    notes.push_back((std::ranges::count(of_b, note) > 0 ? "A and B: " : "A: ") + note);
  for (const std::string& note : of_b) {
    if (std::ranges::count(of_a, note) == 0) notes.push_back("B: " + note);
  }
  for (const Profile* side : {&comparison.a, &comparison.b}) {
    const char* letter = side == &comparison.a ? "A" : "B";
    for (const std::string& alarm : side->alarms) notes.push_back(letter + (": " + alarm));
    if (side->source != Source::table) continue;
    notes.push_back(fmt::format("{}: the visible rows explain {:.0f}% of its {} {}", letter,
                                100 * explained(*side), format_time(side->total_ms), side->clock));
  }
}

}  // namespace

double explained(const Profile& profile) {
  double ms = 0;
  for (const RankTimes& rank : profile.ranks)
    ms += rank.sum_ms() / static_cast<double>(profile.ranks.size());
  return std::min(1.0, ms / profile.total_ms);
}

Comparison compare_profiles(Profile a, Profile b) {
  if (a.source == Source::trace && b.source == Source::table) sum_up_like_table(a, b);
  if (b.source == Source::trace && a.source == Source::table) sum_up_like_table(b, a);
  if (a.wall_ms && b.wall_ms) {
    add_idle_to_table(a);
    add_idle_to_table(b);
  }
  Comparison result{std::move(a), std::move(b)};
  judge_totals(result);
  find_differences(result);
  add_notes(result);
  if (result.a.ranks.empty() || result.b.ranks.empty()) {
    result.verdict = verdict_of(result);
    return result;
  }

  const Profile& slow = result.b_is_slower() ? result.b : result.a;
  const Profile& fast = result.b_is_slower() ? result.a : result.b;
  const double ratio = 1 + result.change;
  std::vector<std::size_t> places;
  if (!result.tie)
    places = stragglers(slow, fast, slow.total_ms * (1 - std::min(ratio, 1 / ratio)));
  for (const std::size_t place : places) result.slow_ranks.push_back(slow.ranks[place].rank);

  const RankTimes times_a = mean_times(result.a, places);
  const RankTimes times_b = mean_times(result.b, places);
  for (std::size_t i = 0; i < kCategoryNames.size(); ++i) {
    const auto category = static_cast<Category>(i);
    if (times_a[category].ms > 0 || times_b[category].ms > 0)
      result.categories.push_back(cause_of(category, times_a[category], times_b[category]));
  }
  std::ranges::stable_sort(result.categories, std::greater(), &Cause::delta_ms);
  result.itemised() ? judge_items(result) : judge_causes(result);
  result.verdict = verdict_of(result);
  return result;
}

}  // namespace parorch::compare
