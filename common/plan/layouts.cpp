#include "common/plan/layouts.hpp"

#include <algorithm>
#include <numeric>

#include "common/base/divisors.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/config/resolve.hpp"
#include "common/config/stack.hpp"

namespace parorch {
namespace {

Strategy unsharded(const Config& config) {
  return config.tp * config.pp > 1 ? Strategy::megatron : Strategy::zero0;
}

/// Below some thousands of tokens, a rank's attention is too short to hide the ring's messages.
/// There `cp` is offered only as far as the batch is too small for the ranks.
std::vector<int> context_degrees(const Config& config) {
  constexpr int kLeastTokens = 4096;
  std::vector<int> degrees;
  bool batch_divides = false;
  for (const int cp : divisors(config.dp_cp())) {
    if (!batch_divides || config.seq / cp >= kLeastTokens || cp == config.cp) degrees.push_back(cp);
    batch_divides = batch_divides || config.global_batch % (config.dp_cp() / cp) == 0;
  }
  return degrees;
}

std::vector<Strategy> strategies(const Config& config, bool must_shard) {
  if (must_shard) return {Strategy::zero1, Strategy::zero2, Strategy::zero3};
  const bool has_unsharded = std::ranges::count(stack_of(config).strategies, Strategy::zero0) > 0;
  // Experts that tp does not split have holders even in a lone replica.
  const bool alone = config.dp_cp() <= 1 && (config.ep == 1 || !stack_of(config).ep_takes_tp);
  if (alone && has_unsharded) return {unsharded(config)};
  return {unsharded(config), Strategy::zero1, Strategy::zero2, Strategy::zero3};
}

/// All ranks, and those of a node. ZeRO-1 crosses the network once a step either way.
std::vector<std::optional<int>> shard_sizes(const Config& config) {
  if (!config.shards()) return {config.shard_ranks};
  std::vector<std::optional<int>> sizes = {std::nullopt};
  if (config.shard_ranks) sizes.push_back(config.shard_ranks);
  const int on_node = config.ranks / config.nodes / config.tp;
  if (config.strategy != Strategy::zero1 && on_node > 1 && on_node < config.dp_cp() &&
      on_node != config.shard_ranks)
    sizes.emplace_back(on_node);
  return sizes;
}

/// How many layers are enough depends on the device, so rank_layouts finds that.
std::vector<std::optional<int>> recomputed_layers(const Config& config) {
  if (config.recompute != Recompute::full || !config.recompute_layers)
    return {config.recompute_layers};
  return {config.recompute_layers, std::nullopt};
}

/// A layer that is recomputed in full has no weight gradients to put off.
std::vector<PipelineSchedule> schedules(const Config& config) {
  if (config.pp == 1 || (config.recompute == Recompute::full && !config.recompute_layers))
    return {config.pipeline_schedule};
  return {PipelineSchedule::one_f_one_b, PipelineSchedule::zero_bubble};
}

/// Two chunks a stage, and any number that shares the layers out evenly.
std::vector<int> interleavings(const Config& config, const ModelSpec& model) {
  std::vector<int> counts = {1};
  for (int count = 2; config.pp > 1 && count * config.pp <= model.layers; ++count) {
    if (count == 2 || model.layers % (count * config.pp) == 0) counts.push_back(count);
  }
  return counts;
}

std::vector<int> expert_degrees(const Config& config, const ModelSpec& model) {
  const int tensor_ranks = stack_of(config).ep_takes_tp ? config.tp : 1;
  int common = model.has_experts() ? config.dp_cp() * tensor_ranks : 1;
  for (const LayerSpec& layer : model.layer_pattern) {
    if (layer.experts) common = std::gcd(common, layer.experts->count);
  }
  return divisors(common);
}

DType usual_grad_dtype(Config config) {
  static const Key& key = *find_key("grad_dtype");
  static const ModelSpec any_model;
  key.set_default(config, {Json(), any_model, Site()});
  return config.grad_dtype;
}

/// Larger ones are no faster, and would make the list grow with the batch.
std::vector<int> micro_batches(const Config& config, const Config& base) {
  constexpr std::int64_t kMostTokens = 1 << 18;
  std::vector<int> sizes = divisors(config.replica_batch());
  std::erase_if(sizes, [&](int size) {
    const bool too_large =
        size > 1 && std::int64_t{size} * config.seq / config.cp > kMostTokens * config.tp;
    // Dividing both by a common factor leaves a rank as many tokens, and fewer messages.
    return too_large || (config.cp != base.cp && std::gcd(config.cp, size) > 1);
  });
  return sizes;
}

/// Multiplies layouts out, one key at a time.
struct Variations {
  const Json& fixed;
  std::vector<Config> layouts;

  /// Unless the key is fixed, or not `offered` by the stack.
  template <class Value, class Values>
  void vary(const char* key, Value Config::*field, const Values& values_of, bool offered = true) {
    if (!offered || fixed.contains(key)) return;
    std::vector<Config> varied;
    for (Config& layout : layouts) {
      for (const Value value : values_of(layout)) {
        layout.*field = value;
        varied.push_back(layout);
      }
    }
    layouts = std::move(varied);
  }
};

/// The ways of splitting the ranks into tp, pp, cp and ep.
std::vector<Config> splits_of(const Config& base, const ModelSpec& model, const Json& fixed) {
  const Stack& stack = stack_of(base);
  Variations splits{fixed, {base}};
  std::vector<Config>& layouts = splits.layouts;
  splits.vary(
      "tp", &Config::tp, [](const Config& c) { return divisors(c.ranks); }, stack.tp);
  std::erase_if(layouts,
                [&](const Config& c) { return model.layer(0).attention.heads % c.tp != 0; });
  splits.vary(
      "pp", &Config::pp, [](const Config& c) { return divisors(c.ranks / c.tp); }, stack.pp);
  std::erase_if(layouts, [&](const Config& c) { return c.dp_cp() == 0 || c.pp > model.layers; });
  splits.vary("cp", &Config::cp, context_degrees, stack.cp);
  std::erase_if(layouts,
                [](const Config& c) { return c.dp() == 0 || c.global_batch % c.dp() != 0; });
  splits.vary(
      "ep", &Config::ep, [&](const Config& c) { return expert_degrees(c, model); }, stack.ep);
  return std::move(layouts);
}

std::vector<Config> layouts_of_split(const Config& split, const Config& base,
                                     const ModelSpec& model, const Json& fixed) {
  const Stack& stack = stack_of(base);
  Variations all{fixed, {split}};
  all.vary("strategy", &Config::strategy, [&](const Config& c) {
    return strategies(c, fixed.contains("shard_ranks") && base.shard_ranks);
  });
  all.vary("shard_ranks", &Config::shard_ranks, shard_sizes, stack.shard_ranks);
  all.vary("micro_batch", &Config::micro_batch,
           [&](const Config& c) { return micro_batches(c, base); });
  all.vary("recompute", &Config::recompute, [&](const Config&) {
    if (fixed.contains("recompute_layers")) return std::vector{Recompute::full};
    return std::vector{Recompute::none, Recompute::selective, Recompute::full};
  });
  all.vary("recompute_layers", &Config::recompute_layers, recomputed_layers);
  all.vary("sequence_parallel", &Config::sequence_parallel, [](const Config& c) {
    return c.tp > 1 ? std::vector<int>{0, 1} : std::vector<int>{0};
  });
  all.vary(
      "virtual_stages", &Config::virtual_stages,
      [&](const Config& c) { return interleavings(c, model); }, stack.virtual_stages);
  all.vary("pipeline_schedule", &Config::pipeline_schedule, schedules, stack.zero_bubble);
  if (!fixed.contains("grad_dtype")) {
    for (Config& layout : all.layouts) layout.grad_dtype = usual_grad_dtype(layout);
  }
  std::erase_if(all.layouts, [&](const Config& c) { return layout_problem(c, model).has_value(); });
  return std::move(all.layouts);
}

}  // namespace

std::vector<Config> legal_layouts(const Config& base, const ModelSpec& model, const Json& fixed) {
  std::vector<Config> layouts;
  for (const Config& split : splits_of(base, model, fixed))
    std::ranges::move(layouts_of_split(split, base, model, fixed), std::back_inserter(layouts));
  return layouts;
}

void sum_gradients_alike(std::vector<Config>& layouts, const Json& fixed) {
  const auto differs = [&](const Config& c) {
    return c.microbatches() != layouts.front().microbatches();
  };
  if (fixed.contains("grad_dtype") || std::ranges::none_of(layouts, differs)) return;
  Config finest = layouts.front();
  finest.ranks = finest.tp * finest.cp * finest.pp;
  finest.micro_batch = 1;
  const DType type = usual_grad_dtype(finest);
  for (Config& layout : layouts) layout.grad_dtype = type;
}

int keys_apart(const Config& from, const Config& to) {
  const auto count = [](auto... differs) { return (static_cast<int>(differs) + ...); };
  return count(from.strategy != to.strategy && (from.shards() || to.shards()), from.tp != to.tp,
               from.pp != to.pp, from.ep != to.ep, from.micro_batch != to.micro_batch,
               from.recompute != to.recompute, from.sequence_parallel != to.sequence_parallel,
               from.virtual_stages != to.virtual_stages, from.cp != to.cp,
               from.shard_ranks != to.shard_ranks, from.recompute_layers != to.recompute_layers,
               from.pipeline_schedule != to.pipeline_schedule);
}

Json layout_keys(const Config& config) {
  const Config usual;
  Json keys = Json::object();
  for (const char* name : kPlannedKeys) {
    const Key& key = *find_key(name);
    Json value = key.codec.write(config);
    if (key.set_default != nullptr || value != key.codec.write(usual))
      keys[name] = std::move(value);
  }
  if (config.grad_dtype != usual_grad_dtype(config))
    keys["grad_dtype"] = find_key("grad_dtype")->codec.write(config);
  return keys;
}

Json changed_keys(const Config& from, const Config& to) {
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
  if (to.grad_dtype != usual_grad_dtype(to)) keys["grad_dtype"] = after["grad_dtype"];
  return keys;
}

std::string flags_of(const Json& keys) {
  std::vector<std::string> words;
  for (const auto& item : keys.items()) {
    const std::string flag = flag_of(item.key());
    const Json& value = item.value();
    if (value.is_boolean()) {
      words.push_back(value == true ? flag : flag + "=false");
    } else if (value.is_object()) {
      for (const auto& member : value.items())
        words.push_back(flag + " " + shell_word(member.key() + "=" + plain_text(member.value())));
    } else if (!value.is_null()) {
      words.push_back(flag + " " + shell_word(plain_text(value)));
    }
  }
  return joined(words, " ");
}

}  // namespace parorch
