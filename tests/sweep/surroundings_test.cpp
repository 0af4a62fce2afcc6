// Sweeps and reports among other processes, other formats, secrets and damaged files.
#include <doctest/doctest.h>

#include "tests/support/sweeps.hpp"

namespace parorch::test {
namespace {

TEST_CASE("two sweeps in one folder run each config once, and two shards run together") {
  const SweepDir sweep("printf $1 >> ran; sleep 0.2", 3);
  Child first(Words{built("parorch")} + sweep.arguments());
  CHECK(sweep.run().json().size() == 3);
  CHECK(first.wait().exit_code == 0);
  CHECK(read_text(sweep / "ran") == "012");

  const SweepDir meeting("touch $1; until test -e 0 -a -e 1; do sleep 0.05; done", 2);
  Child shard(Words{built("parorch")} + meeting.arguments() + words_of("--shard 0/2 --timeout 60"));
  CHECK(meeting.run(words_of("--shard 1/2 --timeout 60")).json()[0]["status"] == "ok");
  CHECK(shard.wait().json()[0]["status"] == "ok");
}

TEST_CASE("secrets reach the ranks and no output for people") {
  const SweepDir sweep(
      R"({"defaults": {"ranks": 1, "command": ["sh", "-c", "test ${#HF_TOKEN} = 10"]},
      "matrix": {"env.HF_TOKEN": ["made-up-01", "made-up-two"]},
      "include": [{"env": {"PGPASSWORD": "made-up", "https_proxy": "http://me:made-up@proxy", "MAX_TOKENS": 7}}]})");
  const auto shown = [](const Words& arguments) {
    const Finished run = parorch_cli(arguments);
    CHECK_MESSAGE(run.exit_code == 0, run.err);
    CHECK_MESSAGE(!says(run.out + run.err, "made-up"), run.out, run.err);
    return run.out;
  };
  CHECK(says(shown({"sweep", sweep.file, "--list"}), "MAX_TOKENS=7"));
  CHECK(shown({"sweep", sweep.file, "--list", "--json"}).find("HIDDEN") != std::string::npos);
  CHECK(says(shown({"sweep", sweep.file, "--out", sweep.out}), "1 ok"));
  CHECK(says(shown({"status", sweep.out}), "HF_TOKEN=HIDDEN"));
  shown({"compare", sweep.out, sweep.out});
  const Words run = words_of("run --model tiny --backend cpu --steps 1 --warmup 0 --out");
  shown(run + Words{sweep / "a"});
  shown(run + Words{sweep / "b", "--seq", "8", "--env", "WANDB_API_KEY=made-up"});
  CHECK(says(shown({"compare", sweep / "a", sweep / "b"}), "HIDDEN"));
  shown({"compare", "--json", sweep / "b", sweep / "a"});
}

TEST_CASE("files are written though standard output fails, and read though the plan is damaged") {
  const SweepDir sweep("true", 1);
  const auto into_full = [](const Words& arguments) {
    return Child(Words{"/bin/sh", "-c", R"(exec "$0" "$@" > /dev/full)", built("parorch")} +
                 arguments)
        .wait()
        .exit_code;
  };
  CHECK(into_full(sweep.arguments() + Words{"--output", sweep / "all.json"}) == 1);
  CHECK(Json::parse(read_text(sweep / "all.json")).size() == 1);
  CHECK(into_full({"report", sweep.out, "--html", sweep / "page.html"}) == 1);
  CHECK(says(read_text(sweep / "page.html"), "</html>"));
  for (const char* damaged : {"", "[{\"id\":", "7"}) {
    write_text(sweep.out + "/progress/planned", damaged);
    const Finished report = parorch_cli({"report", sweep.out});
    CHECK(report.exit_code == 0);
    CHECK(says(report.err, "warning: " + sweep.out + "/progress/planned"));
  }
}

TEST_CASE("a sweep may be YAML, and any other format is named") {
  const TempDir folder;
  const auto listed = [&](const std::string& name, const std::string& text) {
    folder.put(name, text);
    return parorch_cli({"sweep", folder / name, "--list", "--json"});
  };
  const Json wanted = listed("s.json", R"({"defaults": {"model": "tiny", "overlap": false,
      "env": {"V": "1.10", "W": "no"}}, "matrix": {"lr": [1e-4, 0.5]},
      "include": [{"tp": 2}, {"tp": 2, "seed": 3}], "exclude": [{"lr": 0.5}]})")
                          .json();
  const std::string yaml =
      "# A comment\n---\ndefaults:\n  model: tiny\n  overlap: false\n  env: {V: 1.10, W: no}\n"
      "matrix:\n  lr: [1e-4, 0.5]\ninclude:\n- &split {tp: 2}\n- {<<: *split, seed: "
      "3}\nexclude:\n- lr: 0.5\n";
  REQUIRE(wanted.size() == 3);
  CHECK(listed("s.yaml", yaml).json() == wanted);
  CHECK(listed("s.txt", "\xef\xbb\xbf" + yaml).json() == wanted);
  for (const auto& [name, text, words] :
       {std::tuple("s.toml", "name = \"a\"\n", "is TOML; a sweep is JSON or YAML"),
        {"s.json", "[matrix]\ntp = [1]\n", "is TOML or INI"},
        {"s.csv", "model,tp\ntiny,2\n", "is CSV"},
        {"s.xml", "<sweep/>", "is XML"},
        {"s.json", "\x1f\x8b\x08", "compressed with gzip"},
        {"s.yml", "name: a\nname: b\n", "s.yml:2: \"name\" is given twice"},
        {"s.yml", "name: a\n---\nname: b\n", "a second document"},
        {"s.yml", "defaults:\n\ttp: 2\n", "not tabs"},
        {"s.yml", "defaults: !include base.yml\n", "the tag !include"}}) {
    const Finished run = listed(name, text);
    CHECK(run.exit_code == 2);
    CHECK_MESSAGE(says(run.err, words), run.err);
  }
}

TEST_CASE("parallelism-benchmark's older records have the first rank's memory") {
  const TempDir folder;
  const Json record = {{"strategy", "zero0"},
                       {"status", "ok"},
                       {"model_size", "125M"},
                       {"peak_gpu_mem_gb_rank0", 4.5}};
  folder.put("old.json", record.dump());
  const Json report = parorch_cli({"report", folder / "old.json", "--json"}).json();
  CHECK(report["rankings"][0]["layouts"][0]["peak_gpu_mem_gb"] == 4.5);
  CHECK(parorch_cli({"merge", folder / "old.json", "--json"}).json()[0] == record);
}

}  // namespace
}  // namespace parorch::test
