#include "common/plan/fit.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/base/text.hpp"
#include "common/base/words.hpp"
#include "common/plan/layouts.hpp"
#include "common/plan/rough_model.hpp"

namespace parorch {
namespace {

/// The keys to add to a command that gave `from`. Defaults follow other keys, so a new split of the
/// ranks states them again where they would move.
Json changes(const Config& from, const Config& to) {
  const Json before = from;
  const Json after = to;
  Json keys = Json::object();
  const auto add_if_changed = [&](const char* name) {
    if (after[name] != before[name]) keys[name] = after[name].is_null() ? Json("all") : after[name];
  };
  for (const char* name : {"ranks", "global_batch"}) add_if_changed(name);
  for (const char* name : kPlannedKeys) add_if_changed(name);
  if (from.ep != to.ep || from.cp != to.cp || from.shard_ranks != to.shard_ranks ||
      (to.shard_ranks && from.shards() != to.shards()))
    keys["ranks"] = to.ranks;
  if (from.dp() != to.dp() || from.dp_cp() != to.dp_cp()) {
    keys["ranks"] = to.ranks;
    keys["strategy"] = after["strategy"];
    keys["micro_batch"] = to.micro_batch;
  }
  return keys;
}

/// How many keys differ; then how finely the work is split or repeated, which costs time.
std::pair<int, std::int64_t> distance(const Config& from, const Config& to) {
  const auto count = [](auto... differs) { return (static_cast<int>(differs) + ...); };
  return {count(from.strategy != to.strategy, from.tp != to.tp, from.pp != to.pp, from.ep != to.ep,
                from.micro_batch != to.micro_batch, from.recompute != to.recompute,
                from.sequence_parallel != to.sequence_parallel,
                from.virtual_stages != to.virtual_stages, from.cp != to.cp,
                from.shard_ranks != to.shard_ranks, from.recompute_layers != to.recompute_layers,
                from.pipeline_schedule != to.pipeline_schedule),
          std::int64_t{to.tp} * to.cp * to.pp * to.microbatches() +
              count(to.recompute != Recompute::none)};
}

/// Up to `most` layouts that fit, the nearest to `from` first, none a mere addition to an earlier.
std::vector<Fit> nearest_fits(std::vector<Config> layouts, const Config& from,
                              const ModelSpec& model, const Room& room, std::size_t most) {
  constexpr std::int64_t kMostInstructions = 1'000'000;
  const RoughModel rough(model);
  std::erase_if(layouts, [&](const Config& c) { return rough.arena_bytes(c) > room(c, 0); });
  std::vector<Fit> fits;
  const auto try_in_order = [&] {
    std::int64_t instructions = 0;
    for (const Config& layout : layouts) {
      if (fits.size() == most || instructions > kMostInstructions) return;
      if (!fits.empty() && distance(from, layout).first > distance(from, fits[0].config).first)
        return;
      const auto same_remedy = [&](const Fit& fit) {
        Config other = fit.config;
        other.micro_batch = layout.micro_batch;
        other.strategy = layout.strategy;
        if (other.cp != from.cp && layout.cp != from.cp) other.cp = layout.cp;
        if (other.ep != from.ep && layout.ep != from.ep) other.ep = layout.ep;
        return distance(other, layout).first == 0;
      };
      if (std::ranges::any_of(fits, same_remedy)) continue;
      instructions += rough.instructions(with_few_microbatches(layout));
      const StageMemory memory = fullest_memory_quickly(layout, model);
      if (memory.arena_bytes <= room(layout, memory.groups))
        fits.push_back({layout, memory.arena_bytes, memory.host_bytes});
    }
  };
  std::ranges::stable_sort(layouts, {}, [&](const Config& c) {
    return std::pair(distance(from, c), rough.arena_bytes(c));
  });
  try_in_order();
  if (!fits.empty()) return fits;
  most = 1;
  std::ranges::stable_sort(layouts, {}, [&](const Config& c) { return rough.arena_bytes(c); });
  try_in_order();
  return fits;
}

}  // namespace

Config with_few_microbatches(Config config) {
  const int enough = std::max(16, 4 * config.pp) + config.microbatches() % config.pp;
  config.global_batch = std::min(config.microbatches(), enough) * config.micro_batch * config.dp();
  return config;
}

StageMemory fullest_memory_quickly(const Config& config, const ModelSpec& model) {
  constexpr std::int64_t kBytesAToken = 12;  // An input, a target and a loss.
  const Config brief = with_few_microbatches(config);
  StageMemory memory = fullest_memory(brief, model);
  memory.arena_bytes +=
      kBytesAToken * (config.replica_batch() - brief.replica_batch()) * config.seq;
  return memory;
}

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
                                     const Json& fixed, const Room& room) {
  constexpr int kMostRanks = 4096;
  constexpr int kLargestBatch = 500'000'000;
  for (Config more = config; 2 * more.ranks <= kMostRanks && more.global_batch <= kLargestBatch;) {
    more.ranks *= 2;
    if (!fixed.contains("global_batch")) more.global_batch *= 2;
    const std::vector<Fit> fits =
        nearest_fits(legal_layouts(more, model, fixed), config, model, room, 1);
    if (!fits.empty()) return fits.front();
  }
  return std::nullopt;
}

std::string fitting_advice(const Config& config, const ModelSpec& model, const Room& room) {
  constexpr std::size_t kMostNamed = 3;
  const auto words_for = [&](const Fit& fit) {
    return fmt::format(
        "{} ({}{})", flags_of(changes(config, fit.config)), format_bytes(fit.arena_bytes),
        fit.host_bytes > 0
            ? fmt::format(", and {} a rank on the host", format_bytes(fit.host_bytes))
            : "");
  };
  std::vector<Config> others = legal_layouts(config, model, Json::object());
  std::erase_if(others, [&](const Config& other) { return distance(config, other).first == 0; });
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
