// Plans for other stacks than our own, and the figures that users ask of any plan.
#include <doctest/doctest.h>

#include <set>

#include "common/config/stack.hpp"
#include "common/model/inventory.hpp"
#include "common/plan/estimate.hpp"
#include "common/plan/few_microbatches.hpp"
#include "common/plan/layouts.hpp"
#include "tests/support/sweeps.hpp"

namespace parorch::test {
namespace {

Finished ask(const std::string& words) { return parorch_cli(words_of(words)); }

Json planned(const std::string& flags) { return ask("plan --json " + flags).json(); }

std::set<Json> values_of(const Json& plan, const std::string& key) {
  const Json values = column(plan, "/config/" + key);
  return {values.begin(), values.end()};
}

const char* const kEightB =
    "--model llama3-8b --ranks 16 --seq 4096 --global-batch 64 --hardware H100 ";

TEST_CASE("a stack's plan offers only what it can run, in one precision") {
  for (const std::string& name : built_in_stack_names()) {
    INFO(name);
    const Stack stack = load_stack(name);
    const Json plan = planned(kEightB + ("--stack " + name) + (stack.is_own() ? "" : " --all"));
    CHECK(plan[0]["fits"] == true);
    CHECK(values_of(plan, "grad_dtype").size() == 1);
    if (stack.is_own()) continue;
    CHECK((values_of(plan, "tp").size() > 1) == stack.tp);
    CHECK((values_of(plan, "pp").size() > 1) == stack.pp);
    CHECK(values_of(plan, "pipeline_schedule").contains("zero-bubble") == stack.zero_bubble);
    CHECK(values_of(plan, "strategy").contains("zero3") ==
          (name == "fsdp" || name == "deepspeed" || name == "torchtitan"));
  }
}

TEST_CASE("what a stack cannot do, and a profile that cannot be read, are named") {
  const TempDir dir;
  dir.put("typo.json", R"({"base": "fsdp", "matmul_eficiency": 0.5})");
  dir.put("range.json", R"({"base": "fsdp", "data_overlap": 2})");
  dir.put("other.json", R"({"gpu": "H100"})");
  for (const auto& [flags, words] : std::initializer_list<std::pair<std::string, const char*>>{
           {"--stack fsdp --tp 2", "stack fsdp has no tp"},
           {"--stack nanotron --strategy zero3", "its strategies are zero0, zero1"},
           {"--stack deepspeed --recompute selective", "no selective recompute"},
           {"--stack megatorn", "megatron"},
           {"--stack accelerate --hardware A100", "--stack fsdp"},
           {"--stack megatron --dtype fp8 --hardware A100", "A100 has no fp8"},
           {"--stack " + dir / "typo.json", "matmul_efficiency"},
           {"--stack " + dir / "range.json", "data_overlap must be at most 1"},
           {"--stack " + dir / "other.json", "not a stack profile"},
           {"--train-tokens lots", "such as 300B"},
           {"--price 2", "needs --train-tokens"},
           {"--ranks 8,x", "ranks must be"}}) {
    const Finished done = ask("plan " + (kEightB + flags));
    CHECK_MESSAGE(done.exit_code == 2, flags);
    CHECK_MESSAGE(says(done.err, words), done.err);
  }
  CHECK(says(ask("run --model tiny --stack fsdp").err, "give a command"));
}

TEST_CASE("a copied profile plans as its original, and a changed figure shows") {
  const TempDir dir;
  dir.put("same.json", R"({"base": "megatron"})");
  dir.put("slow.json", R"({"base": "megatron", "layer_host_ms": 100})");
  const auto best_ms = [&](const std::string& stack) {
    return planned(kEightB +
                   ("--micro-batch 1 --tp 1 --pp 2 --cp 1 --stack " + stack))[0]["step_ms"]
        .get<double>();
  };
  CHECK(best_ms(dir / "same.json") == best_ms("megatron"));
  // 16 layers and 8 microbatches, at the host's pace.
  CHECK(best_ms(dir / "slow.json") > 16 * 8 * 100);
  CHECK(best_ms("megatron") < 16 * 8 * 100 / 2);
}

TEST_CASE("each stack keeps the bytes a parameter that its source does") {
  for (const auto& [stack, strategy, bytes] :
       std::initializer_list<std::tuple<const char*, const char*, double>>{
           {"megatron", "zero0", 18},
           {"megatron", "zero1", 6 + 12.0 / 8},
           {"deepspeed", "zero2", 2 + 14.0 / 8},
           {"deepspeed", "zero3", 16.0 / 8},
           {"fsdp", "zero3", 16.0 / 8}}) {
    const Resolved run = resolve_defaults({{"model", "llama3-8b"},
                                           {"backend", "cuda"},
                                           {"ranks", 8},
                                           {"micro_batch", 1},
                                           {"stack", stack},
                                           {"strategy", strategy}});
    const auto kinds =
        predict_in_stack(run.config, run.model, load_hardware("H100")).stages[0].kind_bytes;
    CHECK_MESSAGE(kinds[0] + kinds[1] + kinds[2] ==
                      doctest::Approx(bytes * static_cast<double>(parameter_count(run.model))),
                  stack, strategy);
  }
}

TEST_CASE("megatron takes ep from the tensor ranks too, and our engine does not") {
  const std::string keys = "--model qwen3-30b-a3b --ranks 16 --tp 2 --pp 1 --ep 16 --hardware H100";
  CHECK(planned(keys + " --stack megatron")[0]["config"]["sequence_parallel"] == true);
  CHECK(ask("plan " + keys).exit_code == 2);
}

TEST_CASE("a plan's figures follow from its step, and doubtful fits come after the safe ones") {
  const Json plan =
      planned(kEightB + std::string("--stack nanotron --all --train-tokens 1.5T --price 2"));
  std::vector<int> classes;
  for (const Json& layout : plan) {
    const double step_ms = layout["step_ms"];
    const double days = 1.5e12 / (64 * 4096) * step_ms / 86'400'000;
    CHECK(layout["tokens_per_sec"] == doctest::Approx(64 * 4096 * 1e3 / step_ms));
    CHECK(layout["days"] == doctest::Approx(days));
    CHECK(layout["cost"] == doctest::Approx(days * 24 * 16 * 2));
    CHECK((layout["step_ms_range"][0] < step_ms && step_ms < layout["step_ms_range"][1]));
    CHECK((layout["headroom_gb"] >= 0) == (layout["fits"] == true));
    CHECK(layout["device_gb"].get<double>() + layout["headroom_gb"].get<double>() ==
          doctest::Approx(85).epsilon(0.01));
    classes.push_back(layout["fits"] == false ? 2 : layout["too_close_to_call"] == true ? 1 : 0);
  }
  CHECK(std::ranges::is_sorted(classes));
  CHECK(std::set(classes.begin(), classes.end()).size() == 3);
}

TEST_CASE("a list of ranks gives each one's best layout, and fewest the first that fits") {
  const std::string keys =
      "--model llama3-70b --seq 2048 --hardware A100 --stack fsdp --offload none --ranks ";
  const Json table = planned(keys + "64,8,32");
  CHECK(column(table, "/config/ranks") == Json{8, 32, 64});
  CHECK(column(table, "/fits") == Json{false, true, true});
  CHECK(table[1]["step_ms"] == planned(keys + "32")[0]["step_ms"]);
  const int fewest = planned(keys + "fewest")[0]["config"]["ranks"];
  const auto safe = [&](int ranks) {
    const Json best = planned(keys + std::to_string(ranks))[0];
    return best["fits"] == true && best["too_close_to_call"] == false;
  };
  CHECK(safe(fewest));
  CHECK(!safe(fewest - 8));
}

TEST_CASE("a list of ranks does not recommend one that is too close to call") {
  const std::string job =
      "plan --model qwen3-8b --hardware A100 --stack fsdp --seq 4k --global-batch 64 --ranks ";
  REQUIRE(parorch_cli(words_of(job + "2 --json")).json()[0]["too_close_to_call"] == true);
  CHECK(says(parorch_cli(words_of(job + "2,4")).out, "fit safely are 4"));
}

TEST_CASE("explain's causes add up, and its advice holds") {
  for (const char* stack : {"parorch", "megatron"}) {
    const std::string keys =
        kEightB + std::string("--tp 8 --pp 2 --micro-batch 1 --stack ") + stack;
    const Json said = ask("explain --json " + keys).json();
    double sum_ms = 0;
    for (const Json& ms : said["time_ms"]) sum_ms += ms.get<double>();
    CHECK(sum_ms == doctest::Approx(said["step_ms"].get<double>()));
    CHECK(said["time_ms"]["tensor_parallel"] > 0);
    const Json& advice = said["improvements"].back();
    CHECK(advice["step_ms"] < said["step_ms"]);
    const Json followed = ask("explain --json " + keys + " " + flags_of(advice["keys"])).json();
    CHECK(followed["step_ms"] == advice["step_ms"]);
  }
}

TEST_CASE("a long step is predicted from short ones") {
  const Hardware hardware = load_hardware("A100");
  for (const Json& layout :
       {Json{{"strategy", "zero3"}}, Json{{"pp", 4}, {"pipeline_schedule", "zero-bubble"}},
        Json{{"pp", 2}, {"virtual_stages", 3}, {"tp", 2}}}) {
    Json keys = {{"model", "1.3B"},
                 {"backend", "cuda"},
                 {"ranks", 4},
                 {"micro_batch", 1},
                 {"global_batch", 256}};
    keys.update(layout);
    const Resolved run = resolve_config(keys);
    const Prediction whole = predict(run.config, run.model, hardware);
    Prediction quick = predict_quickly(run.config, run.model, hardware);
    INFO(layout.dump());
    CHECK(quick.time.step_ms == doctest::Approx(whole.time.step_ms).epsilon(0.015));
    CHECK(quick.device_bytes == doctest::Approx(whole.device_bytes).epsilon(0.003));
    make_memory_exact(quick, run.config, run.model, hardware);
    CHECK(quick.device_bytes == whole.device_bytes);
    Config longer = run.config;
    longer.global_batch *= 8;
    CHECK(simulated_instructions(longer, run.model) ==
          simulated_instructions(run.config, run.model));
  }
}

TEST_CASE("--emit-deepspeed finds its layout where the plan's best are all pipelines") {
  const TempDir dir;
  const Finished done =
      ask("plan --model llama3-70b --ranks 32 --seq 2048 --global-batch 1024 --hardware A100 "
          "--stack torchtitan --top 1 --emit-deepspeed " +
          dir / "ds.json");
  CHECK_MESSAGE(done.exit_code == 0, done.err);
  CHECK(Json::parse(read_text(dir / "ds.json"))["zero_optimization"]["stage"] == 3);
}

}  // namespace
}  // namespace parorch::test
