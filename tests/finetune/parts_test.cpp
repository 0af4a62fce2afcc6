// The samples' order, the schedule, and DeepSpeed's JSON.
#include <doctest/doctest.h>

#include <numeric>
#include <set>

#include "common/base/error.hpp"
#include "common/base/words.hpp"
#include "common/config/deepspeed.hpp"
#include "common/config/resolve.hpp"
#include "common/finetune/samples.hpp"
#include "orchestrator/plan/export.hpp"
#include "tests/training/cases/finetunes.hpp"

namespace parorch::test {
namespace {

DeepSpeedImport imported(const std::string& text, const char* given = "{}") {
  const TempDir folder;
  write_text(folder / "ds.json", text);
  return import_deepspeed(folder / "ds.json", normalize_keys(Json::parse(given)), {.gpus = 4});
}

TEST_CASE("an epoch has every target once, in an order that follows from its key alone") {
  const TempDir folder;
  std::string ids(103, 0);
  std::iota(ids.begin(), ids.end(), 0);
  write_npy(folder / "ids.npy", ids);
  Samples samples(folder / "ids.npy", 4, 128);
  REQUIRE(samples.size() == 26);
  const auto epoch = [&](std::uint64_t key) {
    samples.shuffle(key);
    std::vector<int> targets;
    for (int first = 0; first < 26; first += 6) {
      const std::size_t before = targets.size();
      int counted = 0;
      for (const Range own : {Range{0, 3}, Range{3, 6}}) {
        const std::vector<std::int32_t> batch = samples.batch(first, 6, own);
        counted = batch.at(24);
        for (int i = 0; i < 12; ++i) {
          if (batch[12 + i] < 0) continue;
          CHECK(batch[12 + i] == batch[i] + 1);
          targets.push_back(batch[12 + i]);
        }
      }
      CHECK(targets.size() - before == counted);
    }
    return targets;
  };
  const std::vector<int> first = epoch(1);
  CHECK(first.size() == 102);
  CHECK(std::set(first.begin(), first.end()).size() == 102);
  CHECK(epoch(2) != first);
  CHECK(epoch(1) == first);
}

TEST_CASE("without offsets, isolated records end at the model's end token") {
  const TempDir folder;
  write_npy(folder / "ids.npy", {5, 6, 9, 7, 8, 5, 9});
  const Samples samples(folder / "ids.npy", 6, 10, {.isolate_records = true, .end_ids = {9}});
  CHECK(samples.batch(0, 1, {0, 1}) ==
        std::vector{5, 6, 9, 7, 8, 5, 6, 9, -1, 8, 5, 9, 0, 1, 2, 0, 1, 2, 5});
}

TEST_CASE("the learning rate rises, then falls as asked") {
  Recipe recipe{.steps = 10, .warmup = 2, .min_lr = 1};
  CHECK(recipe.learning_rate(5, 0) == 2.5);
  CHECK(recipe.learning_rate(5, 2) == 5);
  CHECK(recipe.learning_rate(5, 4) == doctest::Approx(3 + std::sqrt(2)));
  recipe.decay = Decay::linear;
  CHECK(recipe.learning_rate(5, 4) == 4);
  recipe.decay = Decay::constant;
  CHECK(recipe.learning_rate(5, 9) == 5);
}

TEST_CASE("a DeepSpeed JSON gives keys, and all else in it is named") {
  const std::string text = R"({
    "train_batch_size": 32, "gradient_accumulation_steps": 4, "gradient_clipping": 1.0,
    "bf16": {"enabled": true}, "wall_clock_breakdown": false, "scheduler": {"type": "WarmupLR"},
    "optimizer": {"type": "AdamW", "params": {"lr": 2e-5, "betas": [0.9, 0.95], "eps": 1e-8}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e8,
      "offload_optimizer": {"device": "cpu", "pin_memory": false},
      "zenflow": {"topk_ratio": 0.2, "update_interval": "auto", "full_warm_up_rounds": 1,
                  "select_strategy": "step", "select_interval": 8}}})";
  const DeepSpeedImport all = imported(text);
  CHECK(nlohmann::json(all.keys) == nlohmann::json::parse(R"({"strategy": "zero2", "clip": 1.0,
    "lr": 2e-5, "weight_decay": 0.0, "offload": "zenflow", "pin_memory": false, "topk_ratio": 0.2,
    "full_warm_up_rounds": 1, "select_interval": 8, "dtype": "bf16", "global_batch": 32,
    "micro_batch": 2})"));
  CHECK(joined(all.unused) ==
        "optimizer.params.betas (always [0.9,0.999] here), "
        "zero_optimization.zenflow.update_interval (auto), wall_clock_breakdown, scheduler.type, "
        "zero_optimization.reduce_bucket_size");

  const DeepSpeedImport under = imported(text, R"({"offload": "none", "batch": 1, "lr": 1})");
  CHECK(resolve_config(under.keys, {.gpus = 4}).config.global_batch == 4);
  for (const char* name : {"zenflow.topk_ratio", "train_batch_size", "lr (a flag sets lr)"})
    CHECK_MESSAGE(says(joined(under.unused), name), name);
}

TEST_CASE("what a DeepSpeed JSON leaves out has DeepSpeed's default") {
  const DeepSpeedImport bare = imported(R"({"optimizer": {"type": "Adam"}})");
  CHECK(
      nlohmann::json(bare.keys) ==
      nlohmann::json::parse(R"({"clip": 1.0, "lr": 0.001, "weight_decay": 0.0, "dtype": "fp32"})"));
  CHECK(says(joined(bare.assumed), "from 0.19.3 on"));
  CHECK(imported(R"({"gradient_clipping": 0})").keys["clip"] == 0);
  CHECK(imported("{}", R"({"clip": 2, "dtype": "bf16"})").assumed.empty());
  CHECK_FALSE(imported(R"({"bf16": {"enabled": "auto"}})").keys.contains("dtype"));
  CHECK(imported(R"({"optimizer": {"type": "AdamW", "params": {"torch_adam": true}}})")
            .keys["weight_decay"] == 0.01);
  CHECK(imported(R"({"bfloat16": {"enabled": true}, "train_micro_batch_size_per_gpu": 1,
                     "gradient_accumulation_steps": 16})")
            .keys["grad_dtype"] == "bf16");
  const char* text =
      R"({"tensor_parallel": {"autotp_size": 2}, "train_micro_batch_size_per_gpu": 3})";
  const DeepSpeedImport split = imported(text, R"({"ranks": 4})");
  CHECK(split.keys["tp"] == 2);
  CHECK(split.keys["global_batch"] == 6);
  CHECK(split.unused.empty());
  CHECK_FALSE(imported(R"({"tensor_parallel": {"autotp_size": 0}})").keys.contains("tp"));
}

TEST_CASE("DeepSpeed's batch counts data-parallel replicas") {
  const char* text = R"({"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 2})";
  CHECK(imported(text).keys["global_batch"] == 24);
  CHECK(imported(text, R"({"ranks": 4, "tp": 2})").keys["global_batch"] == 12);
  CHECK(imported(R"({"train_batch_size": 8})").keys["micro_batch"] == 2);
}

TEST_CASE("DeepSpeed's MiCS is hybrid sharding, and its hpZ is not") {
  const auto zero = [](const std::string& members) {
    return imported(R"({"zero_optimization": {)" + members + "}}");
  };
  CHECK(zero(R"("stage": 3, "mics_shard_size": 2)").keys["shard_ranks"] == 2);
  CHECK(zero(R"("stage": 3, "mics_shard_size": -1, "zero_hpz_partition_size": 1)").unused.empty());
  CHECK(says(joined(zero(R"("stage": 2, "mics_shard_size": 2)").unused), "needs stage 3"));
  const DeepSpeedImport hpz = zero(R"("stage": 3, "zero_hpz_partition_size": 2)");
  CHECK(!hpz.keys.contains("shard_ranks"));
  CHECK(says(joined(hpz.unused), "zero_hpz_partition_size"));
  CHECK_THROWS_WITH(zero(R"("stage": 3, "mics_shard_size": "x")"),
                    doctest::Contains("mics_shard_size"));
}

TEST_CASE("what a DeepSpeed JSON turns off stays off, and flags win") {
  const auto offload = [](const std::string& device, const std::string& zenflow) {
    return imported(R"({"zero_optimization": {"offload_optimizer": {"device": ")" + device +
                    R"("}, "zenflow": )" + zenflow + "}}")
        .keys.value("offload", "none");
  };
  CHECK(offload("cpu", "false") == "optimizer");
  CHECK(offload("CPU", "{}") == "zenflow");
  CHECK(offload("None", "{}") == "none");
  const DeepSpeedImport small =
      imported(R"({"train_micro_batch_size_per_gpu": 8})", R"({"batch": 2})");
  CHECK(resolve_config(small.keys, {.gpus = 4}).config.micro_batch == 2);
  CHECK(says(joined(small.unused), "does not divide"));
  const char* text = R"({"train_batch_size": 32, "gradient_accumulation_steps": 2})";
  CHECK(says(joined(imported(text, R"({"micro_batch": 1})").unused), "gradient_accumulation"));
}

TEST_CASE("ZenFlow's keys are in the id only under ZenFlow") {
  const auto id = [](const char* offload, double ratio) {
    return resolve_config({{"offload", offload}, {"topk_ratio", ratio}}, {.gpus = 1}).id;
  };
  CHECK(id("optimizer", 0.2) == id("optimizer", 0.3));
  CHECK(id("zenflow", 0.2) != id("zenflow", 0.3));
}

TEST_CASE("what plan writes for DeepSpeed reads back as the same config") {
  const Resolved run = resolve_config(
      {{"strategy", "zero3"}, {"batch", 6}, {"micro_batch", 2}, {"clip", 0.5}}, {.gpus = 4});
  const DeepSpeedImport back = imported(deepspeed_config(run.config).dump());
  CHECK(back.unused.empty());
  CHECK(resolve_config(back.keys, {.gpus = 4}).id == run.id);
}

TEST_CASE("a bad DeepSpeed JSON is refused by the setting's name") {
  for (const char* text : {"[]", R"({"train_batch_size": -1})", R"({"gradient_clipping": "x"})",
                           R"({"zero_optimization": {"offload_optimizer": {"device": 3}}})"}) {
    CHECK_THROWS_AS(imported(text), InputError);
  }
  const TempDir folder;
  const Words run = words_of("run --model tiny --steps 1 --warmup 0 --backend cpu --json --out") +
                    Words{folder / "out", "--deepspeed-config", folder / "ds.json"};
  write_text(folder / "ds.json", R"({"zero_optimization": {"stage": 4}})");
  CHECK(says(parorch_cli(run).err, "zero_optimization.stage: must be a whole number from 0 to 3"));
  write_text(folder / "ds.json", R"({"zero_optimization": {"stage": 3}, "steps_per_print": 1})");
  const Finished done = parorch_cli(run);
  CHECK(done.json()["strategy"] == "zero3");
  CHECK(says(done.err, "steps_per_print"));
}

}  // namespace
}  // namespace parorch::test
