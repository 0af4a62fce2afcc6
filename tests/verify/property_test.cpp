// Any legal layout of any model trains what one rank does. PARORCH_TEST_CASES tries more of them.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <cstdlib>

#include "common/base/values.hpp"
#include "common/config/resolve.hpp"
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

Json random_model(Dice& dice, int tp) {
  const int kv_heads = tp * dice.between(1, 2);
  const int head_dim = 2 * dice.between(2, 7);
  const int layers = dice.between(1, 7);
  const int mlp_width = tp * dice.between(3, 30);
  Json model = {{"vocab_size", dice.between(5, 700)},
                {"tie_word_embeddings", dice.flip()},
                {"initializer_range", 0.1}};
  if (dice.flip()) {
    model.update({{"model_type", "gpt2"},
                  {"n_layer", layers},
                  {"n_head", kv_heads},
                  {"n_embd", kv_heads * head_dim},
                  {"n_inner", mlp_width},
                  {"n_positions", 80}});
  } else {
    const int heads = kv_heads * dice.between(1, 3);
    model.update({{"model_type", "llama"},
                  {"num_hidden_layers", layers},
                  {"num_attention_heads", heads},
                  {"num_key_value_heads", kv_heads},
                  {"head_dim", head_dim},
                  {"hidden_size", heads * dice.between(4, 9)},
                  {"intermediate_size", mlp_width}});
  }
  return model;
}

/// Writes a config.json into the folder, and returns a legal layout of it on 2 to 8 ranks.
Json random_layout(Dice& dice, const TempDir& folder) {
  while (true) {
    const int dp = dice.between(1, 3);
    const int tp = dice.between(1, 4);
    const int pp = dice.between(1, 4);
    const int micro_batch = dice.between(1, 3);
    write_text(folder / "config.json", random_model(dice, tp).dump());
    Json keys = {{"model", folder.path()},
                 {"backend", "cpu"},
                 {"ranks", dp * tp * pp},
                 {"tp", tp},
                 {"pp", pp},
                 {"strategy", fmt::format("zero{}", dice.between(0, 3))},
                 {"micro_batch", micro_batch},
                 {"global_batch", dp * micro_batch * dice.between(1, 5)},
                 {"seq", dice.between(1, 70)},
                 {"sequence_parallel", tp > 1 && dice.flip()},
                 {"virtual_stages", pp > 1 ? dice.between(1, 3) : 1},
                 {"recompute", dice.flip() ? "full" : "none"},
                 {"overlap", dice.between(0, 3) > 0},
                 {"bucket_mb", dice.flip() ? 0.01 : 25},
                 {"clip", dice.flip() ? 0.3 : 0},
                 {"threads", dice.between(1, 2)},
                 {"seed", dice.between(0, 1000)},
                 {"steps", 2}};
    const Resolved run = resolve_defaults(keys);
    const bool sized = run.config.ranks >= 2 && run.config.ranks <= 8;
    if (sized && !layout_problem(run.config, run.model)) return keys;
  }
}

TEST_CASE("random layouts of random models train as one rank does") {
  const char* wanted = std::getenv("PARORCH_TEST_CASES");
  const int cases = wanted != nullptr ? std::stoi(wanted) : 24;
  for (int seed = 0; seed < cases; ++seed) {
    Dice dice(seed);
    const TempDir folder;
    const Json keys = random_layout(dice, folder);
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
