#include "orchestrator/sweep/expand.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <limits>
#include <unordered_set>

#include "common/base/error.hpp"
#include "common/base/text.hpp"
#include "common/model/load.hpp"
#include "orchestrator/record/fields.hpp"

namespace parorch {
namespace {

Json with_flags(Json keys, const Json& flags) {
  // global_batch sets batch, so the file's would undo the flag.
  if (flags.contains("batch")) keys.erase("global_batch");
  overlay_keys(keys, flags);
  return keys;
}

/// A pattern's object, such as env, need only be part of the config's.
bool matches(const Json& pattern, const Json& value) {
  if (!pattern.is_object() || !value.is_object()) return pattern == value;
  const auto items = pattern.items();
  return std::all_of(items.begin(), items.end(), [&](const auto& item) {
    return matches(item.value(), value.value(item.key(), Json()));
  });
}

/// Patterns see a key as it is written, or else its default.
bool is_excluded(const SweepFile& sweep, const Resolved& run) {
  return std::ranges::any_of(sweep.exclude, [&](const Json& pattern) {
    return std::ranges::all_of(pattern.get_ref<const Json::object_t&>(), [&](const auto& item) {
      const auto given = run.given.find(item.first);
      if (given != run.given.end()) return matches(item.second, *given);
      const Codec& codec = find_key(item.first)->codec;
      const Json value = codec.write(run.config);
      return matches(item.second, value) ||
             (value.is_null() && codec.placeholder == kCountOrAll && matches(item.second, "all"));
    });
  });
}

std::int64_t count_of(const Json& keys, const char* name) {
  return static_cast<std::int64_t>(number_field(keys, name).value_or(1));
}

/// One value for the whole sweep, so that its layouts do equal work.
int default_ranks(const std::vector<Json>& entries, const SiteOf& site_of) {
  std::int64_t ranks = 1;
  for (const Json& keys : entries) {
    ranks = std::max({ranks, fewest_ranks(keys.get<Config>()),
                      std::max(site_of(keys).gpus, 1) * count_of(keys, "nodes")});
  }
  return static_cast<int>(std::min<std::int64_t>(ranks, std::numeric_limits<int>::max()));
}

std::vector<RunTask> each_once(std::vector<RunTask> tasks) {
  std::unordered_set<std::string> seen(tasks.size());
  std::erase_if(tasks, [&](const RunTask& task) { return !seen.insert(task.run.id).second; });
  return tasks;
}

std::vector<RunTask> expand(SweepFile& sweep, const Json& flags, const SiteOf& site_of) {
  Resolver resolver;
  std::vector<Json> entries;
  for (Json& written : sweep.matrix) {
    Json keys = with_flags(std::move(written), flags);
    if (sweep.exclude.empty() || !is_excluded(sweep, resolver.resolve(keys, site_of(keys))))
      entries.push_back(std::move(keys));
  }
  for (const Json& written : sweep.include) entries.push_back(with_flags(written, flags));
  if (entries.empty()) throw InputError("exclude leaves no config");

  const auto lacks_ranks = [](const Json& keys) { return field(keys, "ranks").is_null(); };
  const int ranks = std::ranges::any_of(entries, lacks_ranks) ? default_ranks(entries, site_of) : 0;
  std::vector<RunTask> tasks;
  tasks.reserve(entries.size());
  for (Json& keys : entries) {
    if (lacks_ranks(keys)) keys["ranks"] = ranks;
    const Site site = site_of(keys);
    tasks.push_back(make_task(resolver.resolve(std::move(keys), site)));
  }
  return each_once(std::move(tasks));
}

Json dry_run_keys(const Resolved& run, const Json& flags) {
  Json keys = run.given;
  keys["model"] = "tiny";
  keys["ranks"] = run.config.ranks;
  for (const char* name : {"seq", "tokens", "adapter", "lora_targets"}) keys.erase(name);
  if (run.config.lora_rank > 0) keys["lora_rank"] = run.config.lora_rank;
  const std::int64_t seq_unit = std::int64_t{run.config.sequence_parallel ? run.config.tp : 1} *
                                (run.config.cp > 1 ? 2 * run.config.cp : 1);
  if (seq_unit > 1) keys["seq"] = round_up(load_model("tiny").positions, seq_unit);
  for (const char* name :
       {"backend", "dtype", "grad_dtype", "repeat", "duration", "memory_limit"}) {
    if (!flags.contains(name) && field(keys, name) != "cpu") keys.erase(name);
  }
  if (!run.config.fault) {
    keys["warmup"] = flags.value("warmup", Json(1));
    keys["steps"] = flags.value("steps", Json(2));
  }
  return keys;
}

/// The tiny model's feed-forward network becomes the shared expert.
void add_small_experts(Resolved& small, Routing routing) {
  Config& config = small.config;
  LayerSpec& layer = small.model.layer_pattern.front();
  layer.feed_forward = {
      .width = layer.feed_forward.width, .activation = Activation::silu, .gated = true};
  layer.experts = {
      .count = static_cast<int>(round_up(4, config.ep)), .top_k = 2, .width = small.model.width};
  config.routing = routing;
  // The id so far is a dense model's, in which these keys do not count.
  for (const char* key : kRoutingKeys)
    small.id = hash_text(small.id + find_key(key)->codec.write(config).dump());
}

}  // namespace

std::vector<RunTask> expand_sweep(SweepFile sweep, const Json& flags, const SiteOf& site_of) {
  return at_place(sweep.path.string() + ":", [&] { return expand(sweep, flags, site_of); });
}

RunTask dry_run_task(const Resolved& run, const Json& flags, const SiteOf& site_of) {
  const Json keys = dry_run_keys(run, flags);
  Resolved small = resolve_defaults(keys, site_of(keys));
  const Config& config = small.config;
  ModelSpec& model = small.model;
  AttentionSpec& attention = model.layer_pattern.front().attention;
  FeedForwardSpec& feed_forward = model.layer_pattern.front().feed_forward;
  const int widening = feed_forward.width / model.width;
  model.layers = std::max(model.layers, config.pp * config.virtual_stages);
  attention.heads = attention.kv_heads = static_cast<int>(round_up(attention.heads, config.tp));
  model.width = attention.heads * attention.head_dim;
  feed_forward.width = widening * model.width;
  if (config.ep > 1 || (config.command.empty() && run.model.has_experts()))
    add_small_experts(small, run.config.routing);
  return make_task(std::move(small));
}

std::vector<RunTask> dry_run_tasks(const std::vector<RunTask>& tasks, const Json& flags,
                                   const SiteOf& site_of) {
  std::vector<RunTask> small;
  for (const RunTask& task : tasks) {
    small.push_back(task.problem.empty() ? dry_run_task(task.run, flags, site_of) : task);
  }
  return each_once(std::move(small));
}

std::vector<RunTask> shard_of(std::vector<RunTask> tasks, const std::string& shard) {
  std::size_t index = 0;
  std::size_t count = 0;
  const char* end = shard.data() + shard.size();
  const auto first = std::from_chars(shard.data(), end, index);
  const bool well_formed = first.ec == std::errc() && *first.ptr == '/' &&
                           std::from_chars(first.ptr + 1, end, count).ptr == end;
  if (!well_formed || index >= count) {
    throw InputError(
        fmt::format("--shard must be I/N with I from 0 to N - 1, such as 0/4, not \"{}\"", shard));
  }
  if (count == 1) return tasks;
  std::vector<RunTask> own;
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    if (i % count == index) own.push_back(std::move(tasks[i]));
  }
  return own;
}

}  // namespace parorch
