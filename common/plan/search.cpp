#include "common/plan/search.hpp"

#include <algorithm>
#include <atomic>
#include <functional>
#include <future>
#include <map>
#include <set>

#include "common/plan/fit.hpp"
#include "common/plan/partial_recompute.hpp"

namespace parorch {
namespace {

/// Smaller is better.
std::pair<bool, double> merit(bool fits, double step_ms, std::int64_t bytes) {
  return {!fits, fits ? step_ms : static_cast<double>(bytes)};
}

/// An arena is taken to be `shortfall` times its rough size.
void sort_by_promise(std::vector<const Config*>& layouts, const RoughModel& rough,
                     const PartialRecompute& partial, const Hardware& hardware, double shortfall) {
  std::vector<std::pair<std::pair<bool, double>, const Config*>> scored;
  for (const Config* layout : layouts) {
    const std::int64_t bytes = rough.arena_bytes(*layout);
    const double spare_bytes = static_cast<double>(room_bytes(*layout, hardware, 0)) / shortfall -
                               static_cast<double>(bytes);
    const bool may_fit = spare_bytes >= 0;
    const std::optional<Config> lighter = partial.guess(*layout, spare_bytes);
    const double step_ms = may_fit ? rough.step_ms(lighter ? *lighter : *layout, hardware) : 0;
    scored.emplace_back(merit(may_fit, step_ms, bytes), layout);
  }
  std::ranges::sort(scored);
  // The rough model is least sure across these classes, so the best of each are tried first.
  constexpr int kLeaders = 2;
  constexpr double kWithin = 1.5;
  std::map<std::tuple<int, Recompute, bool, bool, bool>, int> seen;
  std::set<const Config*> leaders;
  for (const auto& [promise, layout] : scored) {
    if (promise.first || promise.second > kWithin * scored.front().first.second) break;
    if (++seen[{layout->ep, layout->recompute, layout->pp > 1, layout->tp > 1, layout->cp > 1}] <=
        kLeaders)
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

void in_parallel(std::size_t count, int threads, const std::function<void(std::size_t)>& task) {
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < count; i = next++) task(i);
  };
  // Where a login node allows no more threads, the caller's does the work.
  std::vector<std::future<void>> helpers;
  for (int i = 1; i < threads; ++i)
    helpers.push_back(std::async(std::launch::async | std::launch::deferred, work));
  work();
  for (std::future<void>& helper : helpers) helper.get();
}

/// For the layouts that would be fastest with it, and as many as `instructions` allow.
void add_partial_recompute(std::vector<PlannedLayout>& planned, const RoughModel& rough,
                           const PartialRecompute& partial, const Hardware& hardware,
                           std::int64_t instructions, int threads) {
  std::vector<std::pair<double, std::size_t>> promising;
  for (std::size_t i = 0; i < planned.size(); ++i) {
    const auto& [config, prediction] = planned[i];
    const StageMemory& memory = prediction.stages[prediction.fullest];
    // A layer keeps more than its rough size, so some that seem to need no recompute do.
    constexpr double kUsable = 0.8;
    const auto spare_bytes =
        static_cast<double>(room_bytes(config, hardware, memory.groups) - memory.arena_bytes);
    const std::optional<Config> lighter = partial.guess(config, kUsable * spare_bytes);
    if (!prediction.fits || !lighter) continue;
    promising.emplace_back(prediction.time.step_ms * rough.step_ms(*lighter, hardware) /
                               rough.step_ms(config, hardware),
                           i);
  }
  std::ranges::sort(promising);
  std::size_t count = 0;
  for (; count < promising.size() && instructions > 0; ++count) {
    constexpr int kUsualProbes = 3;
    const Config& config = planned[promising[count].second].config;
    instructions -= rough.instructions(config) +
                    kUsualProbes * rough.instructions(with_few_microbatches(config));
  }
  std::vector<std::optional<PlannedLayout>> found(count);
  in_parallel(count, threads,
              [&](std::size_t i) { found[i] = partial.just_enough(planned[promising[i].second]); });
  for (std::optional<PlannedLayout>& layout : found) {
    if (layout) planned.push_back(std::move(*layout));
  }
}

}  // namespace

std::vector<PlannedLayout> rank_layouts(const std::vector<Config>& layouts, const ModelSpec& model,
                                        const Hardware& hardware, std::int64_t most_instructions,
                                        int threads) {
  std::vector<PlannedLayout> planned;
  const RoughModel rough(model);
  const PartialRecompute partial(layouts, model, rough, hardware);
  std::vector<const Config*> left;
  left.reserve(layouts.size());
  for (const Config& layout : layouts) left.push_back(&layout);
  sort_by_promise(left, rough, partial, hardware, 1);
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
    in_parallel(planned.size() - first, threads, [&](std::size_t i) {
      planned[first + i].prediction = predict(planned[first + i].config, model, hardware);
    });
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
      sort_by_promise(left, rough, partial, hardware, *shortfall);
  }
  if (std::ranges::none_of(planned, [](const PlannedLayout& p) { return p.prediction.fits; })) {
    // Memory is tight, so it is the leanest that may still fit.
    std::ranges::stable_sort(left, {}, [&](const Config* c) { return rough.arena_bytes(*c); });
    take(most_instructions / 4);
  }
  add_partial_recompute(planned, rough, partial, hardware, most_instructions / 4, threads);
  std::ranges::stable_sort(planned, {}, [](const PlannedLayout& layout) {
    const Prediction& prediction = layout.prediction;
    return merit(prediction.fits, prediction.time.step_ms, prediction.device_bytes);
  });
  return planned;
}

}  // namespace parorch
