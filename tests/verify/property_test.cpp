// Any legal layout of any model trains what one rank does. PARORCH_TEST_CASES tries more of them.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <cstdlib>
#include <numeric>

#include "common/base/values.hpp"
#include "common/config/resolve.hpp"
#include "common/model/family.hpp"
#include "tests/support/harness.hpp"

namespace parorch::test {
namespace {

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : key_(random_bits(seed, 0)) {}
  int between(int least, int most) {
    return least + static_cast<int>(random_bits(key_, rolls_++) % (most - least + 1));
  }
  bool flip() { return between(0, 1) == 1; }

 private:
  std::uint64_t key_;
  std::uint64_t rolls_ = 0;
};

Json random_gpt2(Dice& dice, int tp) {
  const int heads = tp * dice.between(1, 2);
  return {{"n_layer", dice.between(1, 7)},
          {"n_head", heads},
          {"n_embd", heads * 2 * dice.between(2, 7)},
          {"n_inner", tp * dice.between(3, 30)},
          {"n_positions", 80}};
}

Json random_decoder(Dice& dice, int tp, const std::string& type) {
  const bool grouped = type != "gpt_neox" && type != "deepseek_v3";
  const int kv_heads = grouped && dice.flip() ? dice.between(1, 2) : tp * dice.between(1, 2);
  const int heads = grouped ? std::lcm(kv_heads, tp) * dice.between(1, 3) : kv_heads;
  Json model = {{"num_hidden_layers", dice.between(1, 7)},
                {"num_attention_heads", heads},
                {"num_key_value_heads", kv_heads},
                {"hidden_size", heads * 2 * dice.between(2, 4)},
                {"intermediate_size", tp * dice.between(3, 30)},
                {"attention_bias", type != "deepseek_v3" && dice.flip()},
                {"pad_token_id", dice.between(0, 4)}};
  if (type == "gpt_neox") {
    model["rotary_pct"] = 1;
  } else {
    model["head_dim"] = 2 * dice.between(2, 7);
  }
  return model;
}

/// The experts' keys, of which a family takes those that it has.
Json random_experts(Dice& dice, int tp, int ep, const Family& family) {
  const int groups = dice.between(1, 2);
  const int experts = groups * ep * dice.between(2, 3);
  const Json all = {{"num_experts", experts},
                    {"num_local_experts", experts},
                    {"n_routed_experts", experts},
                    {"num_experts_per_tok", dice.between(1, std::min(3, experts / groups))},
                    {"moe_intermediate_size", tp * dice.between(1, 9)},
                    {"shared_expert_intermediate_size", tp * dice.between(1, 9)},
                    {"n_shared_experts", dice.between(0, 2)},
                    {"n_group", groups},
                    {"topk_group", 1},
                    {"q_lora_rank", dice.flip() ? Json() : Json(dice.between(3, 12))},
                    {"kv_lora_rank", dice.between(3, 12)},
                    {"qk_rope_head_dim", 2 * dice.between(1, 4)},
                    {"qk_nope_head_dim", dice.between(1, 9)},
                    {"v_head_dim", dice.between(1, 16)},
                    {"rope_interleave", dice.flip()}};
  Json model = {{"first_k_dense_replace", dice.between(0, 2)},
                {"decoder_sparse_step", dice.between(1, 2)}};
  // A lone gate that is normalised is always 1, and its router's gradient only rounding.
  model["norm_topk_prob"] = all["num_experts_per_tok"] > 1 && dice.flip();
  for (const auto& item : all.items()) {
    if (family.defaults.contains(item.key())) model[item.key()] = item.value();
  }
  if (family.model_type == "mixtral" || family.model_type == "gpt_oss")
    model["num_experts_per_tok"] = std::max(2, all["num_experts_per_tok"].get<int>());
  return model;
}

Json random_model(Dice& dice, const Family& family, int tp, int ep) {
  const std::string& type = family.model_type;
  Json model = type == "gpt2" ? random_gpt2(dice, tp) : random_decoder(dice, tp, type);
  if (family.defaults.contains("sliding_window")) model["sliding_window"] = dice.between(1, 40);
  if (!family.names.router.empty()) model.update(random_experts(dice, tp, ep, family));
  model.update({{"model_type", type},
                {"vocab_size", dice.between(5, 700)},
                {"tie_word_embeddings", dice.flip()},
                {"initializer_range", 0.1}});
  return model;
}

/// Writes a config.json into the folder, and returns a legal layout of it on 2 to 8 ranks.
Json random_layout(Dice& dice, const Family& family, const TempDir& folder) {
  // Drawn once, or the limit on ranks would make it rare.
  const bool splits_context = dice.flip();
  while (true) {
    const int ep = family.names.router.empty() ? 1 : dice.between(1, 3);
    const int cp = splits_context ? dice.between(2, 4) : 1;
    const int dp = ep / std::gcd(ep, cp) * dice.between(1, 3);
    const int tp = dice.between(1, 4);
    const int pp = dice.between(1, 4);
    const int micro_batch = dice.between(1, 3);
    write_text(folder / "config.json", random_model(dice, family, tp, ep).dump());
    Json keys = {{"model", folder.path()},
                 {"backend", "cpu"},
                 {"ranks", dp * cp * tp * pp},
                 {"cp", cp},
                 {"tp", tp},
                 {"pp", pp},
                 {"ep", ep},
                 {"strategy", fmt::format("zero{}", dice.between(0, 3))},
                 {"micro_batch", micro_batch},
                 {"global_batch", dp * micro_batch * dice.between(1, 5)},
                 {"seq", cp > 1 ? 2 * cp * dice.between(1, 8) : dice.between(1, 70)},
                 {"sequence_parallel", tp > 1 && dice.flip()},
                 {"virtual_stages", pp > 1 ? dice.between(1, 3) : 1},
                 {"recompute", std::array{"none", "full", "selective"}.at(dice.between(0, 2))},
                 {"pipeline_schedule", pp > 1 && dice.flip() ? "zero-bubble" : "1f1b"},
                 {"overlap", dice.between(0, 3) > 0},
                 {"bucket_mb", dice.flip() ? 0.01 : 25},
                 {"clip", dice.flip() ? 0.3 : 0},
                 {"threads", dice.between(1, 2)},
                 {"seed", dice.between(0, 1000)},
                 {"steps", 2}};
    if (!family.names.router.empty()) keys["routing"] = dice.flip() ? "learned" : "balanced";
    if (keys["recompute"] == "full" && dice.flip()) keys["recompute_layers"] = dice.between(0, 3);
    if (dice.flip()) keys["shard_ranks"] = std::gcd(dp * cp, ep * dice.between(1, 4));
    if (dice.between(0, 3) == 0) keys["lora_rank"] = dice.between(1, 5);
    const Resolved run = resolve_defaults(keys);
    const bool sized = run.config.ranks >= 2 && run.config.ranks <= 8;
    if (sized && !layout_problem(run.config, run.model)) return keys;
  }
}

TEST_CASE("random layouts of random models train as one rank does") {
  const char* wanted = std::getenv("PARORCH_TEST_CASES");
  const int cases =
      wanted != nullptr ? std::stoi(wanted) : 2 * static_cast<int>(all_families().size());
  for (int seed = 0; seed < cases; ++seed) {
    Dice dice(seed);
    const TempDir folder;
    const Json keys = random_layout(dice, all_families()[seed % all_families().size()], folder);
    Words arguments = {"verify", "--json", "--out", folder / "logs"};
    for (const auto& key : keys.items()) {
      arguments.push_back(fmt::format("--{}={}", key.key(), plain_text(key.value())));
    }
    const Finished run = parorch_cli(arguments);
    INFO("seed ", seed, ": ", keys.dump(), "\n", read_text(folder / "config.json"), "\n", run.err);
    CHECK(run.exit_code == 0);
    CHECK(run.json()["layouts"][0]["max_loss_error"] < 2e-5);
    CHECK(run.json()["layouts"][0]["max_grad_error"] < 1e-3);
  }
}

}  // namespace
}  // namespace parorch::test
