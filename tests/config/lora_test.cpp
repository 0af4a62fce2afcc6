// LoRA's keys, and reading PEFT's folders.
#include <doctest/doctest.h>

#include <set>

#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "common/config/resolve.hpp"
#include "common/model/fingerprint.hpp"
#include "common/model/inventory.hpp"
#include "common/model/lora.hpp"
#include "common/model/read_config.hpp"
#include "tests/support/harness.hpp"

namespace parorch::test {
namespace {

constexpr const char* kAdapted = "tests/data/reference/qwen2-tiny";

Words targeted(const char* model, const Json& targets) {
  const Json keys = {{"model", model}, {"lora_rank", 4}, {"lora_targets", targets}};
  return resolve_config(keys).model.lora.value().modules;
}

/// The reference's adapter, with `changes` to its config.
Resolved with_adapter(const TempDir& dir, const char* changes, Json keys = Json::object()) {
  Json json = read_json_file(std::string(kAdapted) + "/adapter/" + kAdapterConfigFile);
  json.update(Json::parse(changes));
  write_text(dir / kAdapterConfigFile, json.dump());
  write_text(dir / kAdapterWeightsFile, "");
  keys.update({{"model", kAdapted}, {"adapter", dir.path()}});
  return resolve_config(keys);
}

TEST_CASE("LoRA adapts every linear layer of a block, unless targets are given") {
  const Resolved run = resolve_config({{"model", "llama3-8b"}, {"lora_rank", 16}});
  CHECK(run.config.lora_alpha == 32);
  CHECK(trainable_count(run.model) == 41'943'040);
  CHECK(parameter_count(run.model) == 8'030'261'248);
  CHECK(targeted("llama3-8b", "v_proj, q_proj") == Words{"self_attn.q_proj", "self_attn.v_proj"});
  CHECK(targeted("phi3-mini", "all-linear").size() == 4);
  CHECK(targeted("tiny", {"c_proj"}) == Words{"attn.c_proj", "mlp.c_proj"});
  CHECK(targeted("tiny", "mlp.c_proj") == Words{"mlp.c_proj"});
  CHECK(lora_targets(*find_preset("tiny"), {.modules = {"attn.c_attn", "mlp.c_proj"}}) ==
        Words{"c_attn", "mlp.c_proj"});
}

TEST_CASE("targets that cannot be adapted are refused") {
  for (const char* target : {"qproj", "proj", "lm_head", "embed_tokens"}) {
    CHECK_THROWS_WITH_AS(targeted("llama3-8b", {"v_proj", target}), doctest::Contains(target),
                         InputError);
  }
  CHECK_THROWS_WITH(targeted("tiny", "h.0.mlp.c_fc"), doctest::Contains("only 1 of 8 layers"));
}

TEST_CASE("LoRA's keys are in the id only where they change the work") {
  const auto id = [](const char* keys) { return resolve_config(Json::parse(keys)).id; };
  CHECK(id(R"({"lora_rank": 0, "lora_alpha": 3, "lora_targets": "c_fc"})") == id("{}"));
  const std::string plain = id(R"({"lora_rank": 4})");
  CHECK(plain != id("{}"));
  CHECK(plain == id(R"({"lora_rank": 4, "lora_alpha": 8, "lora_targets": "all-linear"})"));
  CHECK(plain != id(R"({"lora_rank": 4, "lora_alpha": 4})"));
  CHECK(plain != id(R"({"lora_rank": 4, "lora_targets": "c_fc"})"));
  CHECK(id(R"({"lora_rank": 4, "lora_targets": "c_fc,c_attn"})") ==
        id(R"({"lora_rank": 4, "lora_targets": ["c_attn", "c_fc"]})"));
}

TEST_CASE("an adapter sets the other keys, which may repeat it but not differ") {
  const TempDir dir;
  const Resolved run = with_adapter(dir, R"({"lora_alpha": 6, "lora_dropout": 0.1})");
  CHECK(run.config.lora_rank == 4);
  CHECK(run.config.lora_alpha == 6);
  CHECK(run.config.lora_targets == Words{"q_proj", "v_proj"});
  Json again = {{"model", kAdapted}};
  for (const char* key : {"lora_rank", "lora_alpha", "lora_targets", "adapter"})
    again[key] = Json(run.config)[key];
  CHECK(resolve_config(again).id == run.id);
  CHECK_THROWS_WITH(with_adapter(dir, "{}", {{"lora_rank", 8}}),
                    doctest::Contains("sets lora_rank to 4"));
  CHECK_THROWS_WITH(with_adapter(dir, "{}", {{"lora_targets", "q_proj"}}),
                    doctest::Contains("q_proj,v_proj"));
  CHECK_THROWS_WITH(resolve_config({{"adapter", dir.path()}}), doctest::Contains("--model"));
  CHECK_THROWS_WITH(resolve_config({{"model", kAdapted}, {"adapter", kAdapted}}),
                    doctest::Contains("has no adapter_config.json"));
}

TEST_CASE("an adapter's targets match as in PEFT") {
  const TempDir dir;
  const auto targets = [&](const char* changes) {
    return with_adapter(dir, changes).config.lora_targets;
  };
  CHECK(targets(R"({"target_modules": "all-linear"})").size() == 7);
  CHECK(targets(R"({"target_modules": "model\\..*\\.[qk]_proj"})") == Words{"k_proj", "q_proj"});
  CHECK(targets(R"({"target_modules": ["c_attn", "o_proj"]})") == Words{"o_proj"});
  CHECK(targets(R"({"exclude_modules": ["v_proj"]})") == Words{"q_proj"});
  CHECK(targets(R"({"layers_to_transform": [0, 1, 2, 3]})").size() == 2);
  CHECK(with_adapter(dir, R"({"use_rslora": true})").model.lora.value().scale() == 4);
}

TEST_CASE("what LoraSpec cannot say is refused by name") {
  const TempDir dir;
  for (const char* changes :
       {R"({"peft_type": "IA3"})", R"({"task_type": "SEQ_CLS"})", R"({"use_dora": true})",
        R"({"bias": "all"})", R"({"lora_bias": true})", R"({"modules_to_save": ["lm_head"]})",
        R"({"rank_pattern": {"q_proj": 2}})", R"({"alpha_pattern": {"q_proj": 2}})",
        R"({"layers_to_transform": 0})", R"({"init_lora_weights": "pissa"})",
        R"({"layer_replication": [[0, 2]]})", R"({"a_later_variant": true})", R"({"r": 0})",
        R"({"target_modules": "q_proj"})", R"({"target_modules": "(q"})",
        R"({"target_modules": null})", R"({"target_modules": ["lm_head"]})"}) {
    const std::string name = Json::parse(changes).begin().key();
    CHECK_THROWS_WITH_AS(with_adapter(dir, changes), doctest::Contains(name.c_str()), InputError);
  }
}

TEST_CASE("a command may have LoRA's keys for a model that parorch does not know") {
  const Resolved run = resolve_config(
      {{"command", {"train", "{lora_rank}"}}, {"lora_rank", 8}, {"lora_targets", "wq"}});
  CHECK(run.config.lora_alpha == 16);
  CHECK(!run.model.lora);
}

TEST_CASE("fingerprints stay for the first two families, and tell every newer setting apart") {
  for (const char* name : {"tiny", "llama2-7b", "llama3.2-1b"})
    CHECK(further_settings(*find_preset(name)).empty());
  const std::vector<std::pair<const char*, const char*>> models = {
      {"llama", "{}"},
      {"llama", R"({"mlp_bias": true})"},
      {"llama", R"({"attention_bias": true})"},
      {"llama", R"({"hidden_act": "relu"})"},
      {"llama", R"({"rope_scaling": {"type": "linear", "factor": 2}})"},
      {"llama", R"({"rope_scaling": {"type": "yarn", "factor": 2}})"},
      {"llama", R"({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 9}})"},
      {"mistral", "{}"},
      {"mistral", R"({"sliding_window": 9})"},
      {"gemma2", "{}"},
      {"gemma2", R"({"attn_logit_softcapping": 9})"},
      {"gemma2", R"({"final_logit_softcapping": 9})"},
      {"gemma3_text", "{}"},
      {"gemma3_text", R"({"rope_theta": 9})"},
      {"gemma3_text", R"({"sliding_window_pattern": 3})"},
      {"gpt_neox", "{}"},
      {"gpt_neox", R"({"rotary_pct": 0.5})"},
      {"gpt_neox", R"({"use_parallel_residual": false})"},
      {"granite", "{}"},
      {"granite", R"({"residual_multiplier": 2})"},
      {"granite", R"({"logits_scaling": 2})"},
      {"granite", R"({"embedding_multiplier": 2})"},
      {"smollm3", "{}"}};
  std::set<std::string> seen;
  for (const auto& [type, changes] : models) {
    Json json = Json::parse(changes);
    json["model_type"] = type;
    ModelSpec model = read_config(json);
    CHECK(seen.insert(further_settings(model)).second);
    model.lora = {.rank = 4, .alpha = 8};
    CHECK(seen.insert(further_settings(model)).second);
  }
}

}  // namespace
}  // namespace parorch::test
