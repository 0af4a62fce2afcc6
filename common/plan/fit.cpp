#include "common/plan/fit.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/base/text.hpp"
#include "common/base/words.hpp"
#include "common/plan/estimate.hpp"
#include "common/plan/few_microbatches.hpp"
#include "common/plan/layouts.hpp"

namespace parorch {
namespace {

/// How many keys differ; then how finely the work is split or repeated, which costs time.
std::pair<int, std::int64_t> distance(const Config& from, const Config& to) {
  return {keys_apart(from, to), std::int64_t{to.tp} * to.cp * to.pp * to.microbatches() +
                                    (to.recompute != Recompute::none ? 1 : 0)};
}

/// With their estimated memory, without those that are sure to be too large.
std::vector<Fit> plausible_fits(std::vector<Config> layouts, const ModelSpec& model,
                                const Room& room) {
  std::vector<Fit> fits;
  if (layouts.empty()) return fits;
  const Hardware any = load_hardware("A100");  // The memory does not depend on it.
  Estimator estimator(layouts.front(), model, any);
  const double least = stack_of(layouts.front()).is_own() ? 1 - kEstimatedMemoryError : 1;
  for (Config& layout : layouts) {
    const StageMemory memory = estimator.estimate(layout).fullest();
    if (least * static_cast<double>(memory.arena_bytes) <=
        static_cast<double>(room(layout, memory.groups)))
      fits.push_back({std::move(layout), memory.arena_bytes, memory.host_bytes});
  }
  return fits;
}

/// Up to `most` layouts that fit, the nearest to `from` first, none a mere addition to an earlier.
std::vector<Fit> nearest_fits(std::vector<Config> layouts, const Config& from,
                              const ModelSpec& model, const Room& room, std::size_t most) {
  constexpr std::int64_t kMostInstructions = 1'000'000;
  std::vector<Fit> candidates = plausible_fits(std::move(layouts), model, room);
  std::vector<Fit> fits;
  const auto try_in_order = [&] {
    std::int64_t instructions = 0;
    for (const Fit& candidate : candidates) {
      const Config& layout = candidate.config;
      if (fits.size() == most || instructions > kMostInstructions) return;
      if (!fits.empty() && keys_apart(from, layout) > keys_apart(from, fits[0].config)) return;
      const auto same_remedy = [&](const Fit& fit) {
        Config other = fit.config;
        other.micro_batch = layout.micro_batch;
        other.strategy = layout.strategy;
        if (other.cp != from.cp && layout.cp != from.cp) other.cp = layout.cp;
        if (other.ep != from.ep && layout.ep != from.ep) other.ep = layout.ep;
        return keys_apart(other, layout) == 0;
      };
      if (std::ranges::any_of(fits, same_remedy)) continue;
      if (!stack_of(layout).is_own()) {
        fits.push_back(candidate);
        continue;
      }
      instructions += simulated_instructions(layout, model);
      const StageMemory memory = fullest_memory_quickly(layout, model);
      if (memory.arena_bytes <= room(layout, memory.groups))
        fits.push_back({layout, memory.arena_bytes, memory.host_bytes});
    }
  };
  std::ranges::stable_sort(candidates, {}, [&](const Fit& fit) {
    return std::pair(distance(from, fit.config), fit.arena_bytes);
  });
  try_in_order();
  if (!fits.empty()) return fits;
  most = 1;
  std::ranges::stable_sort(candidates, {}, &Fit::arena_bytes);
  try_in_order();
  return fits;
}

}  // namespace

Json bytes_by_kind(const std::array<std::int64_t, kMemoryKinds>& kind_bytes) {
  Json memory = Json::object();
  for (int kind = 0; kind < kMemoryKinds; ++kind)
    memory[std::string(name_of(static_cast<MemoryKind>(kind)))] = kind_bytes.at(kind);
  return memory;
}

std::string split_by_kind(const std::array<std::int64_t, kMemoryKinds>& kind_bytes,
                          std::int64_t library_bytes) {
  std::vector<std::pair<std::int64_t, std::string_view>> parts = {{library_bytes, "libraries"}};
  for (int i = 0; i < kMemoryKinds; ++i) {
    const auto kind = static_cast<MemoryKind>(i);
    parts.emplace_back(kind_bytes.at(i),
                       kind == MemoryKind::optimizer_states ? "optimizer" : name_of(kind));
  }
  std::ranges::sort(parts, std::greater());
  std::vector<std::string> words;
  for (const auto& [bytes, name] : parts) {
    if (bytes > 0) words.push_back(fmt::format("{} {}", name, format_bytes(bytes)));
  }
  return joined(words);
}

std::optional<Fit> fit_on_more_ranks(const Config& config, const ModelSpec& model,
                                     const Json& fixed, const Room& room, bool as_planned) {
  constexpr int kMostRanks = 4096;
  constexpr int kLargestBatch = 500'000'000;
  for (Config more = config; 2 * more.ranks <= kMostRanks && more.global_batch <= kLargestBatch;) {
    more.ranks *= 2;
    if (!fixed.contains("global_batch")) more.global_batch *= 2;
    std::vector<Config> layouts = legal_layouts(more, model, fixed);
    if (as_planned) sum_gradients_alike(layouts, fixed);
    const std::vector<Fit> fits = nearest_fits(std::move(layouts), config, model, room, 1);
    if (!fits.empty()) return fits.front();
  }
  return std::nullopt;
}

std::string fitting_advice(const Config& config, const ModelSpec& model, const Room& room) {
  constexpr std::size_t kMostNamed = 3;
  const auto words_for = [&](const Fit& fit) {
    return fmt::format(
        "{} ({}{})", flags_of(changed_keys(config, fit.config)), format_bytes(fit.arena_bytes),
        fit.host_bytes > 0
            ? fmt::format(", and {} a rank on the host", format_bytes(fit.host_bytes))
            : "");
  };
  std::vector<Config> others = legal_layouts(config, model, Json::object());
  std::erase_if(others, [&](const Config& other) { return keys_apart(config, other) == 0; });
  std::vector<std::string> words;
  for (const Fit& fit : nearest_fits(std::move(others), config, model, room, kMostNamed))
    words.push_back(words_for(fit));
  if (!words.empty()) return "fits as: " + joined(words);
  if (config.offload == Offload::none) {
    Config offloaded = config;
    offloaded.offload = Offload::optimizer;
    for (const Fit& fit :
         nearest_fits(legal_layouts(offloaded, model, Json::object()), config, model, room, 1))
      words.push_back("fits as: " + words_for(fit));
  }
  if (const auto fit = fit_on_more_ranks(config, model, Json::object(), room)) {
    words.push_back((words.empty() ? "it needs more devices of this size, and fits as: "
                                   : "or on more devices of this size, as: ") +
                    words_for(*fit));
  }
  if (!words.empty()) return joined(words, "; ");
  return "no layout fits, on however many ranks: free some memory, or lower --seq";
}

}  // namespace parorch
