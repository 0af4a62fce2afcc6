// The arithmetic of op::Route and op::RouteBackward for one token, which both back ends share.
//
// A `Team` is the threads that work on the token. It has `lane` and `kLanes`, `sync()`, and over
// all its threads `sum(x)` and `best(candidate)`.
#pragma once

#include <cmath>

#include "common/program/ops/experts.hpp"

namespace parorch::op {

struct Candidate {
  float score = -INFINITY;
  int index = -1;

  /// Any candidate beats none, even with a NaN, so that a diverging run still chooses real experts.
  [[nodiscard]] PARORCH_PORTABLE bool beats(const Candidate& other) const {
    if (index < 0 || other.index < 0) return index >= 0;
    return score > other.score || (score == other.score && index < other.index);
  }
};

/// Of the values that are not NaN, which marks those that are out of the running.
template <class Team>
PARORCH_PORTABLE Candidate best_of(const Team& team, const float* values, int count) {
  Candidate best;
  for (int i = team.lane; i < count; i += Team::kLanes) {
    if (const Candidate next{values[i], i}; !std::isnan(values[i]) && next.beats(best)) best = next;
  }
  return team.best(best);
}

template <class Team>
PARORCH_PORTABLE void score_experts(const Team& team, const RouterRule& rule, const float* logits,
                                    float* scores) {
  const float largest = rule.sigmoid ? 0 : best_of(team, logits, rule.experts).score;
  float sum = 0;
  for (int e = team.lane; e < rule.experts; e += Team::kLanes)
    sum += scores[e] = rule.sigmoid ? 1 / (1 + expf(-logits[e])) : expf(logits[e] - largest);
  sum = rule.sigmoid ? 1 : team.sum(sum);
  for (int e = team.lane; e < rule.experts; e += Team::kLanes) scores[e] /= sum;
  team.sync();
}

/// Takes the experts outside the best groups out of the running. `totals` has room for the groups.
template <class Team>
PARORCH_PORTABLE void keep_best_groups(const Team& team, const RouterRule& rule, float* merits,
                                       float* totals) {
  const int size = rule.experts / rule.groups;
  for (int group = team.lane; group < rule.groups; group += Team::kLanes) {
    float first = -INFINITY;
    float second = -INFINITY;
    for (int e = group * size; e < (group + 1) * size; ++e) {
      second = fmaxf(second, fminf(first, merits[e]));
      first = fmaxf(first, merits[e]);
    }
    totals[group] = first + second;
  }
  team.sync();
  for (int e = team.lane; e < rule.experts; e += Team::kLanes) {
    int better = 0;
    for (int group = 0; group < rule.groups; ++group)
      better += Candidate{totals[group], group}.beats({totals[e / size], e / size}) ? 1 : 0;
    if (better >= rule.top_groups) merits[e] = NAN;
  }
  team.sync();
}

/// The floats of scratch that a token needs.
PARORCH_PORTABLE int routing_scratch(const RouterRule& rule) {
  return 2 * rule.experts + rule.groups;
}

/// `first_choice` is this token's, or negative. `selection_bias` may be null.
template <class Team>
PARORCH_PORTABLE void route_token(const Team& team, const RouterRule& rule, const float* logits,
                                  const float* selection_bias, int first_choice, float* scratch,
                                  int* choices, float* gates) {
  float* scores = scratch;
  float* merits = scratch + rule.experts;
  score_experts(team, rule, logits, scores);
  for (int e = team.lane; e < rule.experts; e += Team::kLanes) {
    const float merit = scores[e] + (selection_bias != nullptr ? selection_bias[e] : 0);
    merits[e] = std::isnan(merit) ? -INFINITY : merit;
  }
  team.sync();
  if (rule.top_groups < rule.groups) keep_best_groups(team, rule, merits, merits + rule.experts);
  float sum = 0;
  for (int j = 0; j < rule.top_k; ++j) {
    const int expert = first_choice >= 0 ? (first_choice + j) % rule.experts
                                         : best_of(team, merits, rule.experts).index;
    if (expert % Team::kLanes == team.lane) merits[expert] = NAN;
    if (j % Team::kLanes == team.lane) choices[j] = expert;
    sum += scores[expert];
  }
  for (int j = team.lane; j < rule.top_k; j += Team::kLanes)
    gates[j] = rule.scale * scores[choices[j]] / (rule.normalize ? sum + 1e-20F : 1);
}

/// Leaves the logits' gradient in the scratch's first elements. `counts` may be null.
template <class Team>
PARORCH_PORTABLE void route_token_backward(const Team& team, const RouterRule& rule,
                                           const float* logits, const int* choices,
                                           const float* grad_gates, const float* counts,
                                           float balance_weight, float* scratch) {
  float* scores = scratch;
  float* grads = scratch + rule.experts;
  score_experts(team, rule, logits, scores);
  const auto over_experts = [&](auto term) {
    float sum = 0;
    for (int e = team.lane; e < rule.experts; e += Team::kLanes) sum += term(e);
    return team.sum(sum);
  };
  const float total =
      counts != nullptr ? over_experts([&](int e) { return scores[e]; }) + 1e-20F : 1;
  const float mean_count =
      counts != nullptr ? over_experts([&](int e) { return scores[e] * counts[e]; }) / total : 0;
  for (int e = team.lane; e < rule.experts; e += Team::kLanes)
    grads[e] = counts != nullptr ? balance_weight * (counts[e] - mean_count) / total : 0;
  team.sync();
  float chosen = rule.normalize ? 1e-20F : 1;
  float pull = 0;
  for (int j = 0; rule.normalize && j < rule.top_k; ++j) {
    chosen += scores[choices[j]];
    pull += scores[choices[j]] * grad_gates[j];
  }
  for (int j = team.lane; j < rule.top_k; j += Team::kLanes)
    grads[choices[j]] += rule.scale * (grad_gates[j] - pull / chosen) / chosen;
  team.sync();
  const float expected =
      rule.sigmoid ? 0 : over_experts([&](int e) { return scores[e] * grads[e]; });
  for (int e = team.lane; e < rule.experts; e += Team::kLanes)
    scores[e] *= rule.sigmoid ? grads[e] * (1 - scores[e]) : grads[e] - expected;
}

}  // namespace parorch::op
