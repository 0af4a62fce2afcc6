#include <doctest/doctest.h>

#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "common/config/resolve.hpp"
#include "tests/support/harness.hpp"

namespace parorch::test {
namespace {

Resolved resolve(const char* keys, const Site& site = {}) {
  return resolve_config(Json::parse(keys), site);
}

TEST_CASE("defaults follow the layout and the machine") {
  const Config cpu = resolve("{}", {.cores = 8}).config;
  CHECK(Json(cpu)["backend"] == "cpu");
  CHECK(cpu.ranks == 1);
  CHECK(cpu.threads == 8);
  CHECK(cpu.seq == 512);
  CHECK(strategy_label(cpu) == "zero0");

  const Config gpu = resolve("{}", {.gpus = 4, .cores = 8, .in_allocation = true}).config;
  CHECK(gpu.ranks == 4);
  CHECK(gpu.global_batch == 16);
  CHECK(gpu.threads == 2);
  CHECK(gpu.grad_dtype == DType::bf16);
  CHECK_FALSE(gpu.share_gpus);

  const Config split = resolve(R"({"tp": 2, "pp": 2})", {.gpus = 8}).config;
  CHECK(split.ranks == 4);
  CHECK(split.microbatches() == 4);
  CHECK(strategy_label(split) == "megatron_tp2_pp2");
  CHECK(strategy_label(resolve(R"({"tp": 2, "strategy": "ZeRO1"})").config) == "zero1_tp2_pp1");
  CHECK(resolve(R"({"pp": 12})", {.gpus = 1}).config.grad_dtype == DType::fp32);

  const Config uneven = resolve(R"({"pp": 4, "global_batch": 18})").config;
  CHECK(uneven.batch == 5);
  CHECK(uneven.micro_batch == 3);
}

TEST_CASE("a config survives JSON, and flags' text reads as JSON does") {
  const Resolved typed = resolve(R"({"model_size": "1.3b", "micro-batch": "2", "graph": "false",
      "lr": "3e-4", "memory_limit": "1.5GiB", "fault": "hang@0:3", "env": ["A=1=2"], "env.B": 3,
      "seed": "18446744073709551615", "backend": "auto"})");
  const Json json = typed.config;
  CHECK(json["model"] == "1.3B");
  CHECK(json["micro_batch"] == 2);
  CHECK(json["graph"] == false);
  CHECK(json["lr"] == 3e-4);
  CHECK(json["memory_limit"] == 1610612736);
  CHECK(json["fault"] == "hang@0:3");
  CHECK(json["env"] == Json{{"A", "1=2"}, {"B", "3"}});
  CHECK(json["seed"] == 18446744073709551615ULL);
  CHECK(Json(json.get<Config>()) == json);
  CHECK(Json(resolve_config(json).config) == json);
}

TEST_CASE("the id follows the work alone") {
  const std::string id = resolve(R"({"ranks": 4})").id;
  CHECK(id == "66377f7e9ca62294");  // Stored results are found by it.
  CHECK(resolve(R"({"ranks": 4})", {.cores = 64, .in_allocation = true}).id == id);
  CHECK(resolve(R"({"ranks": 4, "model": "125m", "global_batch": 16, "micro_batch": 4, "seq": 512,
                    "strategy": "zero0", "lr": 0.0001, "timeout": 5, "env": {}})")
            .id == id);
  for (const char* change :
       {R"({"seq": 256})", R"({"ranks": 2})", R"({"backend": "cuda"})", R"({"threads": 1})",
        R"({"micro_batch": 2})", R"({"env.A": 1})", R"({"strategy": "megatron"})"}) {
    Json keys = {{"ranks", 4}};
    keys.update(Json::parse(change));
    CHECK_MESSAGE(resolve_config(keys).id != id, change);
  }
}

TEST_CASE("bad keys and impossible layouts name the nearest valid choice") {
  const std::vector<std::pair<const char*, const char*>> cases = {
      {R"({"micro_bach": 2})", "did you mean micro_batch?"},
      {R"({"micro_batch_size": 2})", "did you mean micro_batch?"},
      {R"({"model": "1.4B"})", "did you mean 1.3B?"},
      {R"({"strategy": "zer3"})", "did you mean zero3?"},
      {R"({"tp": 0})", "tp must be a whole number from 1"},
      {R"({"tp": 2.5})", "not 2.5"},
      {R"({"lr": "nan"})", "lr must be a number"},
      {R"({"batch": 2, "batch_size": 2})", "given twice"},
      {R"({"memory_limit": 45})", "such as 45GB"},
      {R"({"command": "python train.py"})", "no shell"},
      {R"({"fault": "segv"})", "KIND@RANK:STEP"},
      {R"({"fault": "segv@1:0"})", "ranks are 0 to 0"},
      {R"({"fault": "segv@0:25"})", "are 0 to 24"},
      {R"({"tp": 8})", "12 heads of 125M; the nearest valid choice is tp 6"},
      {R"({"model": "phi3-medium", "tp": 4})", "10 key-value heads"},
      {R"({"pp": 13})", "is pp 12"},
      {R"({"pp": 4, "virtual_stages": 4})", "is virtual_stages 3"},
      {R"({"virtual_stages": 2})", "pp is 1"},
      {R"({"tp": 4, "ranks": 3})", "is ranks 4"},
      {R"({"ranks": 4, "nodes": 3})", "is nodes 2"},
      {R"({"ranks": 4, "global_batch": 7})", "is global_batch 8"},
      {R"({"micro_batch": 3})", "is micro_batch 2"},
      {R"({"sequence_parallel": true})", "tp is 1"},
      {R"({"sequence_parallel": true, "tp": 4, "micro_batch": 2, "seq": 33})", "is seq 32"},
      {R"({"dtype": "bf16"})", "needs backend cuda"},
      {R"({"grad_dtype": "bf16"})", "needs dtype bf16"},
      {R"({"model": "tests/data/reference/gpt2-tiny", "seq": 33})", "is seq 32"},
  };
  for (const auto& item : cases) {
    CHECK_THROWS_WITH_AS(resolve(item.first), doctest::Contains(item.second), InputError);
  }
}

TEST_CASE("JSON files are read as people save them") {
  const TempDir dir;
  const auto read = [&](const std::string& text) {
    write_text(dir / "a.json", text);
    return read_json_file(dir / "a.json");
  };
  CHECK(read("\xef\xbb\xbf// why\r\n{\"b\": [NaN, \"NaN\"], \"a\": {}}").dump() ==
        R"({"b":[null,"NaN"],"a":{}})");
  CHECK_THROWS_WITH(read("{\n\"a\": 1,,}"), doctest::Contains("line 2, column 8"));
  CHECK_THROWS_WITH(read(R"({"a": 1, "a": 2})"), doctest::Contains("given twice"));
  CHECK_THROWS_WITH(read(std::string(100'000, '[')), doctest::Contains("nested too deeply"));
}

}  // namespace
}  // namespace parorch::test
