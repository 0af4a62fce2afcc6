// Learning from real runs: plan --measured, and tune.
#include <doctest/doctest.h>

#include <csignal>
#include <set>

#include "common/plan/layouts.hpp"
#include "tests/support/sweeps.hpp"

namespace parorch::test {
namespace {

const char* const kJob =
    " --json --model llama3-8b --ranks 32 --seq 4096 --global-batch 128 --stack nanotron ";

Finished call(const std::string& words) { return parorch_cli(words_of(words)); }

Json planned_keys(const Json& config) {
  Json keys;
  for (const char* key : kPlannedKeys) keys[key] = config[key];
  return keys;
}

/// The job on a cluster whose network is a tenth of the profile's, as a table of what each layout
/// does.
struct SlowCluster : TempDir {
  SlowCluster() {
    put("slow.json", R"({"gpu": "H100", "gpus_per_node": 8, "network_gbit_per_node": 320})");
    truth = call(std::string("plan --all") + kJob + "--hardware " + *this / "slow.json").json();
    put("runs.jsonl", "");
  }

  /// Its time, or infinity.
  double run(const Json& config) {
    const auto found = std::find_if(truth.begin(), truth.end(), [&](const Json& layout) {
      return planned_keys(layout["config"]) == planned_keys(config);
    });
    REQUIRE(found != truth.end());
    const bool oom = (*found)["fits"] == false;
    lines += Json{{"keys", planned_keys(config)}, {"step_ms", (*found)["step_ms"]}, {"oom", oom}}
                 .dump() +
             "\n";
    put("runs.jsonl", lines);
    return oom ? INFINITY : (*found)["step_ms"].get<double>();
  }

  [[nodiscard]] Json ask(const std::string& command) const {
    return call(command + kJob + "--hardware H100 --measured " + *this / "runs.jsonl").json();
  }

  Json truth;
  std::string lines;
};

TEST_CASE("tune finds the best layout on a slow network that it was not told of, and then stops") {
  SlowCluster cluster;
  std::set<Json> tried;
  std::vector<double> times;
  for (Json said = cluster.ask("tune --next"); !said["next"].is_null();
       said = cluster.ask("tune --next")) {
    REQUIRE(tried.insert(said["next"]).second);
    REQUIRE(tried.size() < cluster.truth.size() / 3);
    times.push_back(cluster.run(said["next"]));
  }
  const double best_ms = cluster.truth[0]["step_ms"];
  CHECK(times.front() > 1.1 * best_ms);
  times.resize(5, INFINITY);
  CHECK(std::ranges::min(times) < 1.03 * best_ms);
}

TEST_CASE("a few runs correct the plan for layouts that have not run") {
  SlowCluster cluster;
  for (const std::size_t layout : {3, 11, 24}) cluster.run(cluster.truth[layout]["config"]);
  const auto mean_error = [&](const Json& plan) {
    std::map<Json, double> predicted_ms;
    for (const Json& layout : plan) predicted_ms[layout["config"]] = layout["step_ms"];
    double sum = 0;
    for (const Json& layout : cluster.truth)
      sum += std::abs(predicted_ms.at(layout["config"]) / layout["step_ms"].get<double>() - 1);
    return sum / static_cast<double>(cluster.truth.size());
  };
  const double plain =
      mean_error(call(std::string("plan --all") + kJob + "--hardware H100").json());
  CHECK(mean_error(cluster.ask("plan --all")) < plain / 3);
}

TEST_CASE("a layout that ran out of memory does not fit, whatever was predicted") {
  SlowCluster cluster;
  const Json first = cluster.ask("tune --next")["next"];
  cluster.put("runs.jsonl", Json{{"keys", planned_keys(first)}, {"oom", true}}.dump());
  const Json said = cluster.ask("tune --next");
  CHECK(said["best"].is_null());
  CHECK(said["next"] != first);
  int found = 0;
  for (const Json& layout : cluster.ask("plan --all"))
    found +=
        planned_keys(layout["config"]) == planned_keys(first) && layout["fits"] == false ? 1 : 0;
  CHECK(found == 1);
}

TEST_CASE("runs are read as people save them, and a bad line is named") {
  const TempDir dir;
  const auto next = [&](const std::string& text) {
    dir.put("runs", text);
    return call(std::string("tune --next") + kJob + "--hardware H100 --measured " + dir / "runs");
  };
  const std::string a =
      R"({"keys": {"tp": 4, "strategy": "zero1", "micro_batch": 1}, "step_ms": 9000, "note": "x"})";
  const std::string b =
      R"({"keys": {"tp": 8, "micro_batch": 2}, "step_ms": 4000, "oom": false, "peak_gb": 40})";
  const Json clean = next(a + "\n" + b + "\n").json();
  CHECK(clean["best"]["tp"] == 8);
  CHECK(next("\xEF\xBB\xBF" + a + "\r\n\r\n" + b).json() == clean);
  CHECK(next("[\n" + a + ",\n" + b + "\n]").json() == clean);
  for (const auto& [line, words] :
       {std::pair(R"({"keys": {"tpp": 2}, "step_ms": 1})", "unknown key"),
        {R"({"keys": {}, "step_ms": -1})", "step_ms must be"},
        {R"({"keys": {}, "step_ms": 4.1})", "is it in seconds"},
        {R"({"keys": {}})", "needs step_ms"},
        {R"({"tp": 2})", "a run is a record"},
        {R"({"keys": {)", "line 2"}}) {
    const Finished done = next(a + "\n" + line);
    CHECK(done.exit_code == 2);
    CHECK_MESSAGE((says(done.err, words) && says(done.err, "line 2")), done.err);
  }
}

/// A program that notes each start, and whose step is longer the smaller its microbatches are. It
/// hangs at its second start while the file `hang` exists.
Words tuning(const TempDir& dir) {
  dir.put("train.sh", R"sh(cd "$(dirname "$0")"; echo "$1 $2" >> starts
      if [ -e hang ] && [ "$(wc -l < starts)" = 2 ]; then sleep 50; fi
      ms=$((160 / $1)); [ "$2" = none ] || ms=$((ms + 50))
      while :; do echo "step $ms ms"; sleep 0.01; done)sh");
  return words_of(
             "tune --json --backend cpu --model tiny --ranks 1 --global-batch 16 --warmup 1 "
             "--steps 2 --trials 3") +
         Words{"--step-pattern", "step (?<ms>[0-9]+) ms", "--out",      dir / "out", "--", "sh",
               dir / "train.sh", "{micro_batch}",         "{recompute}"};
}

TEST_CASE("with a command, tune varies only its keys; killed, it repeats no finished trial") {
  const TempDir dir;
  dir.put("hang", "");
  dir.put("starts", "");
  const auto starts = [&] { return std::ranges::count(read_text(dir / "starts"), '\n'); };
  {
    Child first(Words{built("parorch")} + tuning(dir));
    REQUIRE(eventually([&] { return starts() == 2; }));
    kill(first.pid(), SIGKILL);
    first.wait();
  }
  std::filesystem::remove(dir / "hang");
  const Finished done = parorch_cli(tuning(dir));
  const Json result = done.json();
  CHECK(says(done.err, "15 layouts to choose from"));
  CHECK(starts() == std::ssize(result["trials"]) + 1);
  CHECK(result["best"]["step_ms"]["median"] == 10);
  CHECK(says(done.err, "train.sh 16 none"));
  CHECK(parorch_cli(tuning(dir)).json() == result);
  CHECK(starts() == std::ssize(result["trials"]) + 1);
}

TEST_CASE("tune runs the built-in engine among a sweep's configs, and its results correct a plan") {
  const SweepDir dir(
      R"({"defaults": {"model": "tiny", "ranks": 2, "backend": "cpu", "warmup": 1, "steps": 2},
      "matrix": {"strategy": ["zero0", "zero3"], "micro_batch": [1, 2, 4]}})");
  const Json result = parorch_cli(dir.arguments("tune")).json();
  REQUIRE(result["trials"].size() <= 2);
  const Json times = column(result["trials"], "/step_ms/median");
  CHECK(result["best"]["step_ms"]["median"] == *std::min_element(times.begin(), times.end()));
  CHECK(std::filesystem::exists(dir.out + "/report.html"));
  const Json said = call("tune --next --json " + dir.file + " --measured " + dir.out).json();
  CHECK(said["best"]["strategy"] == result["best"]["config"]["strategy"]);
  CHECK(said["best"]["micro_batch"] == result["best"]["config"]["micro_batch"]);
}

TEST_CASE("tune knows what a stack's scripts do unless told, and when only offload fits") {
  const TempDir dir;
  const auto next = [](const std::string& flags) {
    return call("tune --next --json --seq 2048 " + flags).json();
  };
  const Json titan = next(
      "--model llama3-70b --ranks 64 --hardware H100 --stack torchtitan --seq 8192 --global-batch "
      "64 -- t.py "
      "{tp}");
  CHECK(titan["next"]["tp"] > 1);
  CHECK(titan["next"]["sequence_parallel"] == true);
  dir.put("runs", R"({"keys": {"micro_batch": 2}, "step_ms": 4800})");
  const Json fsdp = next(
      "--model llama3-8b --ranks 8 --global-batch 64 --stack fsdp --hardware A100 --measured " +
      dir / "runs" + " -- t.py {micro_batch}");
  CHECK(fsdp["best"]["strategy"] == "zero3");
  CHECK(next("--model llama3-8b --ranks 2 --stack deepspeed --hardware A100-40GB")["next"]
                                                                                  ["offload"] ==
        "optimizer");
}

TEST_CASE("tune says what it lacks") {
  for (const auto& [words, message] : {std::pair("--model tiny", "needs --ranks"),
                                       {"--ranks 2 -- true {tp}", "needs --model"},
                                       {"--ranks 2 --model tiny -- true", "nothing to tune"},
                                       {"full", "layouts of one job"}}) {
    const Finished done = call(std::string("tune --next --backend cpu ") + words);
    CHECK(done.exit_code == 2);
    CHECK_MESSAGE(says(done.err, message), done.err);
  }
}

TEST_CASE("submit tune writes one job that tunes") {
  const Finished done = call(
      "submit tune --model 6.7B --ranks 8 --hardware A100 --stack megatron --trials 5 --partition "
      "gpu --print -- python train.py --tp {tp}");
  for (const char* words : {"#SBATCH --partition", "tune --trials 4", "--stack megatron",
                            "-- python train.py --tp '{tp}'"})
    CHECK_MESSAGE(says(done.out, words), words, done.out, done.err);
}

TEST_CASE(
    "submit tune takes a shipped sweep's name and --host-memory, and leaves --export to sbatch") {
  const Finished done = call(
      "submit tune full --model 1.3B --ranks 4 --hardware A100 --host-memory 50GB --export ALL "
      "--print");
  for (const char* words : {"sweeps/full.json", "--host-memory 50GB", "#SBATCH --export"})
    CHECK_MESSAGE(says(done.out, words), words, done.out, done.err);
}

TEST_CASE("a run of an unknown model corrects no plan") {
  const TempDir dir;
  call("exec --backend cpu --out " + dir / "out" + " -- true");
  const Finished done = call("tune --next --backend cpu --model tiny --ranks 2 --measured " +
                             dir / "out" + " -- true {micro_batch}");
  CHECK_MESSAGE(says(done.err, "run without --model"), done.err);
}

TEST_CASE("a command's record has the prediction of its stack") {
  const TempDir dir;
  Hardware hardware = load_hardware("A40");
  hardware.gpu = false;
  write_text(dir / "cpu.json", hardware_text(hardware));
  const auto record = [&](const std::string& flags) {
    return call("exec --json --backend cpu --out " + dir / "out" + " --hardware " +
                dir / "cpu.json" + flags + " -- true")
        .json();
  };
  CHECK(record(" --model tiny")["prediction"].is_null());
  CHECK(record(
            " --model tiny --strategy zero3 --ranks 2 --stack deepspeed")["prediction"]["step_ms"] >
        record(" --model tiny --strategy zero3 --ranks 2 --stack fsdp")["prediction"]["step_ms"]);
  CHECK(says(record(" --stack fsdp")["notes"].dump(), "no prediction: give --model"));
}

}  // namespace
}  // namespace parorch::test
