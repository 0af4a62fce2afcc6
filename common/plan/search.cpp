#include "common/plan/search.hpp"

#include <algorithm>
#include <atomic>
#include <future>

#include "common/plan/rough_model.hpp"

namespace parorch {
namespace {

/// Smaller is better.
std::pair<bool, double> merit(bool fits, double step_ms, std::int64_t bytes) {
  return {!fits, fits ? step_ms : static_cast<double>(bytes)};
}

std::vector<const Config*> by_promise(const std::vector<Config>& layouts, const RoughModel& rough,
                                      const Hardware& hardware) {
  std::vector<std::pair<std::pair<bool, double>, const Config*>> scored;
  for (const Config& layout : layouts) {
    const std::int64_t bytes = rough.arena_bytes(layout);
    const bool may_fit = bytes <= room_bytes(layout, hardware, 0);
    scored.emplace_back(merit(may_fit, rough.step_ms(layout, hardware), bytes), &layout);
  }
  std::ranges::sort(scored);
  std::vector<const Config*> order;
  order.reserve(scored.size());
  for (const auto& entry : scored) order.push_back(entry.second);
  return order;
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
  std::vector<const Config*> left = by_promise(layouts, rough, hardware);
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
      planned.push_back({*layout});
    }
    left = std::move(passed);
    predict_all(std::span(planned).subspan(first), model, hardware, threads);
  };
  // A whole list is worth a little more time.
  std::int64_t all_instructions = 0;
  for (const Config& layout : layouts) all_instructions += rough.instructions(layout);
  take(all_instructions * 2 / 3 <= most_instructions ? all_instructions : most_instructions);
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
