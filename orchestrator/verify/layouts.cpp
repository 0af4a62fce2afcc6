#include "orchestrator/verify/layouts.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/error.hpp"
#include "common/base/values.hpp"

namespace parorch {
namespace {

constexpr int kUsualRanks = 4;

bool gives(const Json& keys, const char* name) { return !keys.value(name, Json()).is_null(); }

/// `base`, with those of `more` that it does not give.
Json filled(Json base, const Json& more) {
  for (const auto& key : more.items()) {
    if (!gives(base, key.key().c_str())) base[key.key()] = key.value();
  }
  return base;
}

/// Expert parallelism at its widest, alone and beside each other axis; then with experts that
/// several ranks hold, and so shard.
void add_expert_kinds(std::vector<std::vector<Json>>& kinds, const std::vector<int>& divisors) {
  const auto add = [&](const char* beside, int least_holders, const Json& more) {
    std::vector<Json>& kind = kinds.emplace_back();
    for (const int ep : divisors) {
      for (const int degree : beside != nullptr ? divisors : std::vector{1}) {
        if (ep > divisors.front() / degree / least_holders) continue;
        kind.push_back(filled({{"ep", ep}}, more));
        if (beside != nullptr) kind.back()[beside] = degree;
      }
    }
  };
  add(nullptr, 1, Json::object());
  add("tp", 1, {{"sequence_parallel", true}});
  add("pp", 1, {{"strategy", "zero2"}});
  add(nullptr, 2, {{"strategy", "zero1"}, {"clip", 0.5}});
  add(nullptr, 2, {{"strategy", "zero3"}, {"recompute", "full"}});
  add(nullptr, 1, {{"cp", 2}, {"recompute", "selective"}});
  if (divisors.size() > 1) add(nullptr, 2, {{"strategy", "zero2"}, {"shard_ranks", divisors[1]}});
}

/// Context parallelism at its widest, then hybrid sharding with the largest groups.
void add_context_and_hybrid_kinds(std::vector<std::vector<Json>>& kinds,
                                  const std::vector<int>& divisors) {
  std::vector<Json> context;
  std::vector<Json> hybrid;
  for (const int degree : divisors) {
    context.push_back({{"cp", degree}});
    if (degree < divisors.front())
      hybrid.push_back({{"strategy", "zero3"}, {"shard_ranks", degree}, {"clip", 0.5}});
  }
  kinds.push_back(std::move(context));
  kinds.push_back(std::move(hybrid));
}

/// One rank would drop other tokens.
bool drops_by_context_rank(const Resolved& run) {
  return run.config.cp > 1 && run.config.capacity_factor > 0 && run.model.has_experts();
}

/// Kinds of layout. Of each, the first that is legal is taken, so the widest comes first.
std::vector<std::vector<Json>> kinds_of_layout(const Config& config, const ModelSpec& model) {
  const int ranks = config.ranks;
  const int half_batch = config.batch % 2 == 0 ? config.batch / 2 : 1;
  std::vector<std::vector<Json>> kinds = {
      {Json{{"strategy", "zero0"}}},
      {Json{{"strategy", "zero1"}, {"clip", 0.5}}},
      {Json{{"strategy", "zero2"}, {"micro_batch", half_batch}}},
      {Json{{"strategy", "zero3"}, {"recompute", "full"}}}};
  std::vector<int> divisors;
  for (int degree = ranks; degree > 1; --degree) {
    if (ranks % degree == 0) divisors.push_back(degree);
  }
  const auto add = [&](bool tensor, bool pipeline, const Json& more) {
    std::vector<Json>& kind = kinds.emplace_back();
    for (const int tp : tensor ? divisors : std::vector{1}) {
      for (const int pp : pipeline ? divisors : std::vector{1}) {
        // A ZeRO stage needs ranks left over to shard among.
        if (tp > ranks / pp / (more.contains("strategy") ? 2 : 1)) continue;
        kind.push_back(filled({{"tp", tp}, {"pp", pp}}, more));
      }
    }
  };
  add(true, false, Json::object());
  add(true, false, {{"sequence_parallel", true}});
  add(false, true, Json::object());
  add(false, true, {{"virtual_stages", 2}});
  add(true, true, {{"recompute", "full"}});
  add(true, false, {{"strategy", "zero3"}, {"sequence_parallel", true}});
  add(false, true, {{"strategy", "zero1"}});
  add(true, true, {{"strategy", "zero2"}, {"clip", 0.5}});
  add(false, true, {{"pipeline_schedule", "zero-bubble"}, {"recompute", "selective"}});
  add_context_and_hybrid_kinds(kinds, divisors);
  add(true, false, {{"cp", 2}, {"sequence_parallel", true}, {"recompute", "selective"}});
  add(false, true,
      {{"cp", 2},
       {"strategy", "zero2"},
       {"pipeline_schedule", "zero-bubble"},
       {"recompute", "full"},
       {"recompute_layers", 1}});
  if (model.has_experts()) add_expert_kinds(kinds, divisors);
  return kinds;
}

std::vector<Json> covering_set(const Json& keys, const Site& site) {
  std::vector<Json> layouts;
  const Resolved plain = resolve_defaults(keys, site);
  for (const std::vector<Json>& kind : kinds_of_layout(plain.config, plain.model)) {
    const auto legal = std::ranges::find_if(kind, [&](const Json& layout) {
      const Resolved run = resolve_defaults(filled(keys, layout), site);
      return !layout_problem(run.config, run.model) && !drops_by_context_rank(run);
    });
    if (legal == kind.end()) continue;
    Json layout = *legal;
    if (gives(keys, "recompute")) layout.erase("recompute_layers");
    layouts.push_back(filled(keys, layout));
  }
  // Resolving the keys as they are then says what is wrong with them.
  if (layouts.empty()) layouts.push_back(keys);
  return layouts;
}

Resolved on_one_rank(const Config& config, const Json& dtype, const Site& site) {
  constexpr std::int64_t kMostTokensAtOnce = 4096;
  const bool at_once = std::int64_t{config.global_batch} * config.seq <= kMostTokensAtOnce;
  Json keys = {{"ranks", 1},
               {"dtype", dtype},
               {"graph", false},
               {"overlap", false},
               {"micro_batch", at_once ? config.global_batch : 1}};
  const Json all = config;
  for (const char* name :
       {"model", "backend", "global_batch", "seq", "warmup", "steps", "lr", "weight_decay", "clip",
        "seed", "tokens", "token_type", "timeout", "stall_timeout", "env", "lora_rank",
        "lora_alpha", "lora_targets", "adapter"}) {
    keys[name] = all.at(name);
  }
  for (const char* name : kRoutingKeys) keys[name] = all.at(name);
  // Both are worked out for each microbatch.
  if (config.capacity_factor > 0 || config.router_loss > 0)
    keys["micro_batch"] = config.micro_batch;
  // Plain offload must give what no offload does; ZenFlow can only be compared with itself.
  if (config.offload == Offload::zenflow) {
    for (const char* name : {"offload", "topk_ratio", "update_interval", "select_interval",
                             "full_warm_up_rounds", "overlap_step"}) {
      keys[name] = all.at(name);
    }
  }
  return resolve_config(keys, site);
}

std::string name_of(const Resolved& run) {
  const Json all = run.config;
  std::string name = fmt::format("{} {}", strategy_label(run.config), plain_text(all["dtype"]));
  for (const char* key :
       {"shard_ranks", "micro_batch", "sequence_parallel", "virtual_stages", "pipeline_schedule",
        "recompute", "recompute_layers", "clip", "offload"}) {
    if (run.given.contains(key)) name += fmt::format(" {}={}", key, plain_text(run.given[key]));
  }
  return name;
}

}  // namespace

std::vector<Check> checks_for(const Json& keys, const Site& site) {
  if (gives(keys, "command")) {
    throw InputError("verify reads the built-in engine's gradients, so it takes no command");
  }
  // The two middle steps run as in training, one queued behind the other.
  const Json base = filled(keys, {{"model", "tiny"}, {"warmup", 0}, {"steps", 4}});
  constexpr std::array kLayoutKeys = {"strategy",
                                      "tp",
                                      "cp",
                                      "pp",
                                      "ep",
                                      "shard_ranks",
                                      "sequence_parallel",
                                      "virtual_stages",
                                      "pipeline_schedule"};
  const bool chosen = std::ranges::any_of(kLayoutKeys, [&](auto key) { return gives(keys, key); });
  // One rank would only be compared with itself.
  const bool lone = !gives(keys, "ranks") && resolve_defaults(base, site).config.ranks == 1;
  const Json group = lone ? filled(base, {{"ranks", kUsualRanks}}) : base;

  std::vector<Check> checks;
  for (const Json& layout : chosen ? std::vector{group} : covering_set(group, site)) {
    const Resolved run = resolve_config(layout, site);
    if (drops_by_context_rank(run)) {
      throw InputError(
          "with cp, capacity_factor drops by each rank's own tokens, so one rank trains another "
          "model; verify with --capacity-factor 0, or with --cp 1");
    }
    const Resolved alone = on_one_rank(run.config, "fp32", site);
    if (run.config.dtype != DType::fp32 && !gives(keys, "dtype")) {
      Json exact = layout;
      exact["dtype"] = exact["grad_dtype"] = "fp32";
      const Resolved in_fp32 = resolve_config(exact, site);
      checks.push_back({name_of(in_fp32), in_fp32, alone, alone});
    }
    checks.push_back(
        {name_of(run), run, alone, on_one_rank(run.config, Json(run.config)["dtype"], site)});
  }
  return checks;
}

}  // namespace parorch
