#include "common/plan/search.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <functional>
#include <future>

#include "common/plan/candidates.hpp"
#include "common/plan/few_microbatches.hpp"
#include "common/plan/layouts.hpp"

namespace parorch {
namespace {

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

/// Smaller is better.
std::pair<int, double> merit_of(const PlannedLayout& layout) {
  const Prediction& prediction = layout.prediction;
  if (!prediction.fits) return {2, static_cast<double>(prediction.device_bytes)};
  return {prediction.too_close_to_call ? 1 : 0, prediction.time.step_ms};
}

/// By its estimate, times what simulating its neighbours has shown.
std::pair<bool, double> promise_of(const Candidate& candidate, double time_ratio,
                                   double memory_ratio) {
  const double bytes = candidate.arena_bytes * memory_ratio;
  const int more_layers =
      candidate.stage_layers - candidate.config.recompute_layers.value_or(0) - 1;
  if (bytes - more_layers * candidate.layer_bytes > candidate.safe_bytes) return {true, bytes};
  return {false, candidate.step_ms * time_ratio};
}

/// The estimate of how many layers to recompute may be off by some. Nothing if the layout turns out
/// to need none, or all.
std::optional<PlannedLayout> with_layers_settled(const Candidate& candidate, Prediction first,
                                                 const ModelSpec& model, const Hardware& hardware) {
  const auto margin = static_cast<double>(margin_bytes(candidate.config, hardware));
  PlannedLayout tried{candidate.config, std::move(first)};
  std::optional<PlannedLayout> best;
  int layers = tried.config.recompute_layers.value_or(0);
  int too_few = -1;
  int enough = candidate.stage_layers;
  while (true) {
    const double spare_layers =
        (static_cast<double>(tried.prediction.headroom_bytes) - margin) / candidate.layer_bytes;
    if (tried.prediction.fits_safely()) {
      enough = layers;
      best = tried;
      constexpr double kMayHoldALayer = 0.7;
      if (spare_layers < kMayHoldALayer) break;
    } else {
      too_few = layers;
    }
    if (enough - too_few <= 1) break;
    layers = static_cast<int>(
        std::clamp(layers - std::floor(spare_layers), too_few + 1.0, enough - 1.0));
    tried.config.recompute_layers = layers;
    tried.prediction = predict_quickly(tried.config, model, hardware);
  }
  return enough > 0 ? best : std::nullopt;
}

/// Simulates the candidates in the order of their promise.
class Simulations {
 public:
  Simulations(const std::vector<Candidate>& candidates, const ModelSpec& model,
              const Hardware& hardware, int threads)
      : model_(model), hardware_(hardware), threads_(threads) {
    for (const Candidate& candidate : candidates)
      open_.push_back({&candidate, simulated_instructions(candidate.config, model)});
  }

  std::vector<PlannedLayout> run(std::int64_t most_instructions) && {
    std::int64_t all_instructions = 0;
    for (const Open& each : open_) all_instructions += each.instructions;
    // A whole list is worth a little more time.
    if (all_instructions / 3 * 2 <= most_instructions) simulate_first(open_.size());
    // In rounds, whose size does not depend on the threads, so that every machine finds the same.
    constexpr int kRounds = 12;
    while (!open_.empty() && spent_ < most_instructions * (has_fit() ? 1 : 2))
      simulate_first(choose_round(most_instructions / kRounds));
    return std::move(planned_);
  }

 private:
  struct Open {
    const Candidate* candidate;
    std::int64_t instructions;
    /// Of the nearest simulated layouts: how far they are, how many, and the sums of their
    /// simulated over their estimated figures.
    int apart = 4;
    int neighbours = 1;
    double time_ratios = 1, memory_ratios = 1;

    /// The farther a layout is from all that is known, the more it may surprise.
    [[nodiscard]] std::tuple<bool, double, const Candidate*> promise() const {
      constexpr double kDoubtForAKey = 0.012;
      const double hope = (1 - kDoubtForAKey * apart) / neighbours;
      const auto [too_large, figure] =
          promise_of(*candidate, time_ratios * hope, memory_ratios * hope);
      return {too_large, figure, candidate};
    }
  };

  [[nodiscard]] bool has_fit() const {
    return std::ranges::any_of(planned_,
                               [](const PlannedLayout& layout) { return layout.prediction.fits; });
  }

  /// Moves the most promising to the front, and returns how many. Of two neighbours it takes one,
  /// which will tell of the other.
  std::size_t choose_round(std::int64_t instructions) {
    constexpr std::size_t kMostInARound = 32;
    constexpr std::size_t kLookedAt = 256;
    const auto looked_at =
        open_.begin() + static_cast<std::ptrdiff_t>(std::min(kLookedAt, open_.size()));
    std::ranges::partial_sort(open_, looked_at, {}, &Open::promise);
    std::size_t count = 0;
    for (auto next = open_.begin();
         next != looked_at && count < kMostInARound && (count < 2 || instructions > 0); ++next) {
      const auto is_neighbour = [&](const Open& taken) {
        return keys_apart(taken.candidate->config, next->candidate->config) <= 1;
      };
      if (std::ranges::any_of(std::span(open_).first(count), is_neighbour)) continue;
      instructions -= next->instructions;
      std::swap(open_[count++], *next);
    }
    return count;
  }

  void simulate_first(std::size_t count) {
    const std::vector<Open> taken(open_.begin(),
                                  open_.begin() + static_cast<std::ptrdiff_t>(count));
    open_.erase(open_.begin(), open_.begin() + static_cast<std::ptrdiff_t>(count));
    std::vector<Prediction> firsts(count);
    std::vector<std::optional<PlannedLayout>> results(count);
    in_parallel(count, threads_, [&](std::size_t i) {
      const Candidate& candidate = *taken[i].candidate;
      firsts[i] = predict_quickly(candidate.config, model_, hardware_);
      results[i] = candidate.layer_bytes > 0
                       ? with_layers_settled(candidate, firsts[i], model_, hardware_)
                       : PlannedLayout{candidate.config, firsts[i]};
    });
    for (std::size_t i = 0; i < count; ++i) {
      spent_ += taken[i].instructions * (taken[i].candidate->layer_bytes > 0 ? 2 : 1);
      learn(*taken[i].candidate, firsts[i]);
      if (std::optional<PlannedLayout>& result = results[i]) planned_.push_back(std::move(*result));
    }
  }

  void learn(const Candidate& known, const Prediction& prediction) {
    const double time_ratio = prediction.time.step_ms / known.step_ms;
    const double memory_ratio =
        static_cast<double>(prediction.stages[prediction.fullest].arena_bytes) / known.arena_bytes;
    for (Open& other : open_) {
      const int apart = keys_apart(known.config, other.candidate->config);
      if (apart > other.apart) continue;
      if (apart < other.apart) other = {other.candidate, other.instructions, apart, 0, 0, 0};
      ++other.neighbours;
      other.time_ratios += time_ratio;
      other.memory_ratios += memory_ratio;
    }
  }

  const ModelSpec& model_;
  const Hardware& hardware_;
  int threads_;
  std::vector<Open> open_;
  std::vector<PlannedLayout> planned_;
  std::int64_t spent_ = 0;
};

void keep_most_promising(std::vector<Candidate>& candidates, std::size_t count) {
  if (candidates.size() <= count) return;
  std::ranges::stable_sort(candidates, {}, [](const Candidate& c) {
    return promise_of(c, 1, 1 - kEstimatedMemoryError);
  });
  // The leanest stay, in case that none of the others fits after all.
  const auto rest = candidates.begin() + static_cast<std::ptrdiff_t>(count - count / 10);
  std::ranges::stable_sort(rest, candidates.end(), {}, &Candidate::arena_bytes);
  candidates.resize(count);
}

}  // namespace

void sort_best_first(std::vector<PlannedLayout>& layouts) {
  std::ranges::stable_sort(layouts, {}, merit_of);
}

std::vector<PlannedLayout> rank_layouts(const std::vector<Config>& layouts, const ModelSpec& model,
                                        const Hardware& hardware, std::int64_t most_instructions,
                                        int threads, std::size_t most_estimated) {
  constexpr std::size_t kMostToSimulate = 4000;
  const bool all = most_instructions == kEveryLayout;
  const bool simulates = stack_of(layouts.front()).is_own();
  Estimator estimator(layouts.front(), model, hardware);
  std::vector<Candidate> candidates;
  std::vector<PlannedLayout> planned;
  const auto thin_out = [&] {
    if (!all) keep_most_promising(candidates, kMostToSimulate);
    sort_best_first(planned);
    if (!all) planned.resize(std::min(planned.size(), most_estimated));
  };
  for_each_candidate(
      layouts, estimator, hardware, [&](Candidate candidate, const Estimate& estimate) {
        if (simulates) {
          candidates.push_back(std::move(candidate));
        } else {
          planned.push_back(
              {candidate.config, prediction_of(estimate, candidate.config, hardware)});
        }
        if (!all && (candidates.size() > 2 * kMostToSimulate ||
                     planned.size() > 2 * most_estimated + kMostToSimulate))
          thin_out();
      });
  thin_out();
  if (!simulates) return planned;
  planned = Simulations(candidates, model, hardware, threads).run(most_instructions);
  sort_best_first(planned);
  make_memory_exact(planned.front().prediction, planned.front().config, model, hardware);
  sort_best_first(planned);
  return planned;
}

}  // namespace parorch
