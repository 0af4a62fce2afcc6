#include "orchestrator/record/speed.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace parorch {
namespace {

/// Interpolated, as NumPy does.
double median(const std::vector<double>& values) { return quantile(values, 0.5); }

void keep_first(std::optional<double>& kept, const std::optional<double>& value) {
  if (value && (!kept || !std::isfinite(*value))) kept = value;
}

void add_timed_ms(const GroupOutcome& group, int warmup, std::vector<double>& times) {
  for (const auto& [number, step] : group_steps(group)) {
    if (number >= warmup && step.ms) times.push_back(*step.ms);
  }
}

/// When the first timed step began and each one ended.
std::vector<double> step_bounds_s(const GroupOutcome& group, int warmup) {
  std::vector<double> bounds;
  const RankReport& rank = group.ranks.front();
  for (std::size_t i = 0; i < rank.steps.size(); ++i) {
    if (rank.steps[i].step < warmup) continue;
    if (bounds.empty()) bounds.push_back(rank.step_ends_s[i] - rank.steps[i].ms.value_or(0) / 1e3);
    bounds.push_back(rank.step_ends_s[i]);
  }
  return bounds;
}

/// How many steps, with the part of the one under way, were done at `time_s`.
double steps_done(const std::vector<double>& bounds, double time_s) {
  const auto next = std::ranges::upper_bound(bounds, time_s);
  const auto passed = static_cast<double>(next - bounds.begin());
  if (next == bounds.end()) return passed - 1;
  return passed - (*next - time_s) / (*next - *(next - 1));
}

void add_concurrency(TrainingRecord& record, const std::vector<Round>& rounds, int warmup,
                     double samples) {
  std::vector<double> joint;
  std::vector<double> alone;
  for (const Round& round : rounds) {
    if (!round.alone) return;
    const auto together = joint_steps_per_s(round.copies, warmup);
    const auto single = joint_steps_per_s({*round.alone}, warmup);
    if (!together || !single) return;
    joint.push_back(samples * *together);
    alone.push_back(samples * *single);
  }
  const double best_joint = quantile(joint, 1);
  const double best_alone = quantile(alone, 1);
  record.concurrency = recorded::Concurrency{
      .joint_samples_per_sec = median(joint),
      .one_copy_samples_per_sec = median(alone),
      .ratio = median(joint) / median(alone),
      .best = recorded::BestConcurrency{.joint_samples_per_sec = best_joint,
                                        .one_copy_samples_per_sec = best_alone,
                                        .ratio = best_joint / best_alone}};
}

}  // namespace

double quantile(std::vector<double> values, double fraction) {
  std::ranges::sort(values);
  const double place = fraction * static_cast<double>(values.size() - 1);
  const double below = std::floor(place);
  return std::lerp(values[static_cast<std::size_t>(below)],
                   values[static_cast<std::size_t>(std::ceil(place))], place - below);
}

std::map<int, protocol::Step> group_steps(const GroupOutcome& group) {
  std::map<int, protocol::Step> steps;
  for (const RankReport& rank : group.ranks) {
    for (const protocol::Step& step : rank.steps) {
      protocol::Step& merged = steps[step.step];
      merged.step = step.step;
      if (step.ms && std::isfinite(*step.ms) && *step.ms > merged.ms.value_or(0))
        merged.ms = step.ms;
      keep_first(merged.loss, step.loss);
      keep_first(merged.grad_norm, step.grad_norm);
    }
  }
  return steps;
}

double median_step_ms(const GroupOutcome& group, int warmup) {
  std::vector<double> times;
  add_timed_ms(group, warmup, times);
  return median(times);
}

std::optional<double> joint_steps_per_s(const std::vector<GroupOutcome>& copies, int warmup) {
  std::vector<std::vector<double>> all;
  std::vector<double> starts;
  std::vector<double> ends;
  for (const GroupOutcome& copy : copies) {
    all.push_back(step_bounds_s(copy, warmup));
    if (all.back().empty()) return std::nullopt;
    starts.push_back(all.back().front());
    ends.push_back(all.back().back());
  }
  const double common_start = quantile(starts, 1);
  const double common_end = quantile(ends, 0);
  const double span = quantile(ends, 1) - quantile(starts, 0);
  if (span <= 0) return std::nullopt;
  const bool overlapped = common_end - common_start > span / 4;
  double steps = 0;
  for (const std::vector<double>& bounds : all) {
    steps += overlapped ? steps_done(bounds, common_end) - steps_done(bounds, common_start)
                        : static_cast<double>(bounds.size() - 1);
  }
  return steps / (overlapped ? common_end - common_start : span);
}

void add_speed(TrainingRecord& record, const std::vector<Round>& rounds, int warmup,
               std::optional<double> samples_per_step, const Sampler& sampler) {
  std::vector<double> all_ms;
  std::vector<double> rates;
  for (const Round& round : rounds) {
    std::vector<double> times;
    for (const GroupOutcome& copy : round.copies) {
      std::vector<double> own;
      add_timed_ms(copy, warmup, own);
      if (sampler) own = sampler(own);
      times.insert(times.end(), own.begin(), own.end());
    }
    if (times.empty()) return;
    rates.push_back(samples_per_step.value_or(0) * 1e3 / median(times));
    all_ms.insert(all_ms.end(), times.begin(), times.end());
  }
  record.step_ms = recorded::StepTimes{.median = median(all_ms),
                                       .min = quantile(all_ms, 0),
                                       .max = quantile(all_ms, 1),
                                       .p95 = quantile(all_ms, 0.95),
                                       .samples = list_of_values(all_ms)};
  if (!samples_per_step) return;
  record.throughput_samples_per_sec = median(rates);
  record.repeats =
      recorded::Repeats{.best = quantile(rates, 1),
                        .median = median(rates),
                        .spread = (quantile(rates, 1) - quantile(rates, 0)) / median(rates),
                        .samples = list_of_values(rates)};
  add_concurrency(record, rounds, warmup, *samples_per_step);
}

std::optional<std::string> noise_warning(const TrainingRecord& record) {
  constexpr std::size_t kFewestSteps = 8;
  constexpr double kWidestSpread = 0.1;
  const std::vector<Number>& samples = *record.step_ms->samples;
  if (record.timing != "measured" || samples.size() < kFewestSteps) return std::nullopt;
  std::vector<double> ms;
  ms.reserve(samples.size());
  for (const Number& sample : samples) ms.push_back(*sample);
  const double low = quantile(ms, 0.25);
  const double high = quantile(ms, 0.75);
  if (high - low <= kWidestSpread * median(ms)) return std::nullopt;
  return fmt::format(
      "the step times are noisy: their middle half spans {:.3g} to {:.3g} ms; look for "
      "other work on the machine, or raise --warmup and --steps",
      low, high);
}

}  // namespace parorch
