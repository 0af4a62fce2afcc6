#include "common/plan/search.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <set>

#include "common/plan/rough_model.hpp"

namespace parorch {
namespace {

/// Smaller is better.
std::pair<bool, double> merit(bool fits, double step_ms, std::int64_t bytes) {
  return {!fits, fits ? step_ms : static_cast<double>(bytes)};
}

/// An arena is taken to be `shortfall` times its rough size.
void sort_by_promise(std::vector<const Config*>& layouts, const RoughModel& rough,
                     const Hardware& hardware, double shortfall) {
  std::vector<std::pair<std::pair<bool, double>, const Config*>> scored;
  for (const Config* layout : layouts) {
    const std::int64_t bytes = rough.arena_bytes(*layout);
    const bool may_fit = shortfall * static_cast<double>(bytes) <=
                         static_cast<double>(room_bytes(*layout, hardware, 0));
    scored.emplace_back(merit(may_fit, rough.step_ms(*layout, hardware), bytes), layout);
  }
  std::ranges::sort(scored);
  // The rough model is least sure across these classes, so the best of each are tried first.
  constexpr int kLeaders = 2;
  constexpr double kWithin = 1.5;
  std::map<std::tuple<int, Recompute, bool, bool>, int> seen;
  std::set<const Config*> leaders;
  for (const auto& [promise, layout] : scored) {
    if (promise.first || promise.second > kWithin * scored.front().first.second) break;
    if (++seen[{layout->ep, layout->recompute, layout->pp > 1, layout->tp > 1}] <= kLeaders)
      leaders.insert(layout);
  }
  std::ranges::stable_partition(scored,
                                [&](const auto& entry) { return leaders.contains(entry.second); });
  std::ranges::transform(scored, layouts.begin(), [](const auto& entry) { return entry.second; });
}

/// If most of these did not fit, how many times their rough size they took: the lower quartile.
std::optional<double> shortfall_of(std::span<const PlannedLayout> planned,
                                   const RoughModel& rough) {
  const auto fits = [](const PlannedLayout& layout) { return layout.prediction.fits; };
  if (2 * std::ranges::count_if(planned, fits) >= std::ssize(planned)) return std::nullopt;
  std::vector<double> ratios;
  for (const auto& [config, prediction] : planned) {
    ratios.push_back(static_cast<double>(prediction.device_bytes) /
                     static_cast<double>(rough.arena_bytes(config)));
  }
  std::ranges::sort(ratios);
  return ratios[ratios.size() / 4];
}

void predict_all(std::span<PlannedLayout> planned, const ModelSpec& model, const Hardware& hardware,
                 int threads) {
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < planned.size(); i = next++)
      planned[i].prediction = predict(planned[i].config, model, hardware);
  };
  // Where a login node allows no more threads, the caller's does the work.
  std::vector<std::future<void>> helpers;
  for (int i = 1; i < threads; ++i)
    helpers.push_back(std::async(std::launch::async | std::launch::deferred, work));
  work();
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace

std::vector<PlannedLayout> rank_layouts(const std::vector<Config>& layouts, const ModelSpec& model,
                                        const Hardware& hardware, std::int64_t most_instructions,
                                        int threads) {
  std::vector<PlannedLayout> planned;
  const RoughModel rough(model);
  std::vector<const Config*> left;
  left.reserve(layouts.size());
  for (const Config& layout : layouts) left.push_back(&layout);
  sort_by_promise(left, rough, hardware, 1);
  std::int64_t spent = 0;
  const auto take = [&](std::int64_t instructions) {
    const std::size_t first = planned.size();
    std::vector<const Config*> passed;
    for (const Config* layout : left) {
      const std::int64_t cost = rough.instructions(*layout);
      if (instructions <= 0 || (cost > most_instructions && !planned.empty())) {
        passed.push_back(layout);
        continue;
      }
      instructions -= cost;
      spent += cost;
      planned.push_back({*layout});
    }
    left = std::move(passed);
    predict_all(std::span(planned).subspan(first), model, hardware, threads);
  };
  // A whole list is worth a little more time.
  std::int64_t all_instructions = 0;
  for (const Config& layout : layouts) all_instructions += rough.instructions(layout);
  if (all_instructions * 2 / 3 <= most_instructions) take(all_instructions);
  // In rounds, so that the time does not all go to layouts that turn out too large.
  constexpr int kRounds = 3;
  for (int round = 1; round <= kRounds && !left.empty(); ++round) {
    const std::size_t first = planned.size();
    take(ceil_div(most_instructions, kRounds) * round - spent);
    if (const auto shortfall = shortfall_of(std::span(planned).subspan(first), rough))
      sort_by_promise(left, rough, hardware, *shortfall);
  }
  if (std::ranges::none_of(planned, [](const PlannedLayout& p) { return p.prediction.fits; })) {
    // Memory is tight, so it is the leanest that may still fit.
    std::ranges::stable_sort(left, {}, [&](const Config* c) { return rough.arena_bytes(*c); });
    take(most_instructions / 4);
  }
  std::ranges::stable_sort(planned, {}, [](const PlannedLayout& layout) {
    const Prediction& prediction = layout.prediction;
    return merit(prediction.fits, prediction.time.step_ms, prediction.device_bytes);
  });
  return planned;
}

}  // namespace parorch
