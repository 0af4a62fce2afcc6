// What a sweep file means.
#include <doctest/doctest.h>

#include "tests/support/sweeps.hpp"

namespace parorch::test {
namespace {

Json list(const std::string& file, const std::string& flags = "") {
  return parorch_cli(Words{"sweep", file, "--list", "--json"} + words_of(flags),
                     {{"CUDA_VISIBLE_DEVICES", ""}})
      .json();
}

TEST_CASE("the shipped sweeps are what they claim") {
  const Json full = list("sweeps/full.json");
  CHECK(column(full, "/global_batch") == Json(std::vector(20, 16)));
  CHECK(column(full, "/recompute") == Json(std::vector<std::string>(20, "full")));
  CHECK(column(list("sweeps/concurrency.json"), "/repeat") == Json{3, 3, 3, 3});

  const TempDir out;
  const Finished dry = parorch_cli(
      {"sweep", "sweeps/full.json", "--dry_run", "--strict", "--json", "--out", out.path()});
  CHECK(dry.exit_code == 0);
  CHECK(column(dry.json(), "/strategy") ==
        Json{"zero0", "zero3", "megatron_tp4_pp1", "megatron_tp2_pp2"});
  CHECK(column(dry.json(), "/model_size") == Json(Words(4, "tiny")));
  CHECK(says(dry.err, "fastest: "));

  const Json layouts =
      parorch_cli(
          words_of("sweep sweeps/layouts.json --backend cpu --warmup 0 --steps 2 --json --out") +
          Words{out.path()})
          .json();
  CHECK(layouts.size() == 18);
  for (const double loss : column(layouts, "/loss/1"))
    CHECK(loss == doctest::Approx(layouts[0]["loss"][1].get<double>()).epsilon(1e-5));
}

TEST_CASE("matrix, exclude, include and flags combine") {
  const SweepDir sweep(R"({"defaults": {"global_batch": 8, "env": {"A": "1"}},
      "matrix": {"model": ["125m", "1.3B"], "env.B": [2], "layout": [{"strategy": "zero3"}, {"tp": 2, "pp": 2}]},
      "exclude": [{"model": "125M", "tp": 1}],
      "include": [{"model": "2.7B"}, {"model": "2.7B", "seq": 512}]})");
  const Json configs = list(sweep.file);
  CHECK(column(configs, "/model") == Json{"125M", "1.3B", "1.3B", "2.7B"});
  CHECK(column(configs, "/strategy") == Json{"megatron", "zero3", "megatron", "zero0"});
  CHECK(column(configs, "/ranks") == Json{4, 4, 4, 4});
  CHECK(configs[0]["env"] == Json{{"A", "1"}, {"B", "2"}});

  const Json replaced = list(sweep.file, "--model 6.7B --batch 3 --env A=3");
  CHECK(column(replaced, "/global_batch") == Json{12, 12, 12});
  CHECK(replaced[0]["env"] == Json{{"A", "3"}, {"B", "2"}});
}

TEST_CASE("a bad sweep file is refused with the place") {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"matrx": {}})", "did you mean matrix?"},
      {R"({"tp": 2})", "belongs in defaults"},
      {R"({"matrix": {"layout": [{}, {"stratgy": "zero3"}]}})",
       "matrix.layout[1]: unknown key \"stratgy\"; did you mean strategy?"},
      {R"({"matrix": {"tp": []}})", "matrix.tp is empty"},
      {R"({"matrix": {"tp": [1], "layout": [{"tp": 2}]}})", "both set tp"},
      {R"({"matrix": {"model": ["7B"]}})", "unknown model"},
      {R"({"exclude": [{"modle": "125M"}]})", "exclude[0]"},
      {R"({"exclude": [{"model": "125M"}]})", "leaves no config"},
      {R"({"defaults": {"command": ["echo", "{sed}"]}})", "did you mean seed?"},
      {R"({"defaults": {"command": ["echo"], "params": {"tp": 1}}})", "is a config key"},
      {"{\n\"name\": }", "line 2"},
      {"[]", "a sweep is an object"},
  };
  for (const auto& item : cases) {
    const SweepDir sweep(item.first);
    const Finished run = sweep.run();
    INFO(item.first, ": ", run.err);
    CHECK(run.exit_code == 2);
    CHECK(says(run.err, sweep.file));
    CHECK(says(run.err, item.second));
    CHECK_FALSE(std::filesystem::exists(sweep.out));
  }
}

TEST_CASE("no outcome stops a sweep, and --strict tells") {
  const SweepDir sweep(R"({"defaults": {"ranks": 1}, "include": [{"tp": 8, "ranks": 8},
      {"command": ["no-such-program"]}, {"command": ["false"]}, {"command": ["true"]}]})");
  const Finished run = sweep.run();
  CHECK(run.exit_code == 0);
  CHECK(column(run.json(), "/status") == Json{"invalid", "invalid", "crash", "ok"});
  CHECK(says(run.json()[0]["error"], "12 heads"));
  const Finished again = sweep.run({"--strict"});
  CHECK(again.exit_code == 1);
  CHECK(again.json() == run.json());
  CHECK(sweep.results().size() == 4);
}

TEST_CASE("placeholders reach a command as single words, with no shell") {
  const SweepDir sweep(
      R"json({"defaults": {"ranks": 2, "model": "tiny", "params": {"text": "a b; $(id) {tp}"},
      "command": ["printf", "%s|", "{text}", "--n={size}", "{global-batch}", "{layers}", "{sweep_dir}",
                  "{{tp}}", "${HOME}", "{'a': 1}"]},
      "matrix": {"params": [{"size": 1}, {"size": 2.5}]}})json");
  const Json records = sweep.run().json();
  REQUIRE(records.size() == 2);
  CHECK(records[1]["engine"] == "printf");
  CHECK(read_text(sweep.out + "/" + records[1]["logs"].get<std::string>() + "/rank1.log") ==
        "a b; $(id) {tp}|--n=2.5|8|8|" + sweep.path().string() + "|{tp}|${HOME}|{'a': 1}|");
}

TEST_CASE("LoRA's keys stay valid in params, and win there") {
  const SweepDir sweep(
      R"({"defaults": {"params": {"lora_rank": 7, "adapter": "own"}, "lora_targets": ["q", "v"],
      "command": ["printf", "%s|", "{lora_rank}", "{adapter}", "{lora_targets}"]}})");
  const Json record = sweep.run().json().at(0);
  CHECK(record["config"]["lora_rank"] == 0);
  CHECK(read_text(sweep.out + "/" + record["logs"].get<std::string>() + "/rank0.log") ==
        "7|own|q,v|");
}

TEST_CASE("so do the experts' keys") {
  const SweepDir sweep(R"({"defaults": {"params": {"ep": 8, "routing": "sinkhorn"},
      "command": ["printf", "%s|", "{ep}", "{routing}", "{capacity_factor}", "{label}"]}})");
  const Json record = sweep.run().json().at(0);
  CHECK(record["config"]["ep"] == 1);
  CHECK(read_text(sweep.out + "/" + record["logs"].get<std::string>() + "/rank0.log") ==
        "8|sinkhorn|0.0|zero0|");
}

TEST_CASE("a sweep has ranks for its cp, and runs a layout once whose keys do nothing") {
  const SweepDir sweep(R"({"matrix": {"layout": [{"cp": 6, "seq": 600}, {"strategy": "zero3"}],
      "shard_ranks": ["all", 3], "pipeline_schedule": ["1f1b", "zero-bubble"]}})");
  const Finished dry = sweep.run({"--dry-run"});
  CHECK(column(dry.json(), "/strategy") == Json{"zero0_cp6", "zero3", "zero3"});
  CHECK(column(dry.json(), "/status") == Json(3, "ok"));
  CHECK(column(dry.json(), "/num_gpus") == Json(3, 6));
  CHECK(says(dry.err, "zero3 shard_ranks=3"));
  CHECK(says(sweep.run(words_of("--dry-run --recompute-layers 2")).err,
             "recompute_layers does nothing without --recompute full"));
}

TEST_CASE("a dry run's model grows to the layout") {
  const SweepDir sweep(
      R"({"include": [{"ranks": 3, "tp": 3, "sequence_parallel": true, "micro_batch": 1, "seq": 6},
      {"ranks": 5, "pp": 5, "virtual_stages": 2}]})");
  CHECK(column(sweep.run({"--dry-run"}).json(), "/status") == Json{"ok", "ok"});
  CHECK(parorch_cli(words_of("run --tp 3 --dry-run --out") + Words{sweep.out}).exit_code == 0);
}

}  // namespace
}  // namespace parorch::test
