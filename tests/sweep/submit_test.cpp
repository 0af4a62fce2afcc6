// What submit asks of Slurm. tests/slurm sends it to a real one.
#include <doctest/doctest.h>

#include "tests/support/sweeps.hpp"

namespace parorch::test {
namespace {

/// With no Slurm on PATH.
Finished print_scripts(const TempDir& dir, const std::string& words) {
  return parorch_cli(words_of("submit " + words + " --print --json --out") + Words{dir / "out"},
                     {{"PATH", dir.path()}});
}

void mock(const TempDir& dir, const std::string& name, const std::string& script) {
  write_text(dir / name, "#!/bin/sh\n" + script + "\n");
  std::filesystem::permissions(dir / name, std::filesystem::perms::owner_all);
}

TEST_CASE("an array asks for what its configs need, unless told otherwise") {
  const TempDir dir;
  const Json usual =
      print_scripts(dir, "sweeps/full.json --qos high -A lab --throttle 3").json()["scripts"];
  REQUIRE(usual.size() == 1);
  for (const char* line :
       {"--array=0-19%3\n", "--gres=gpu:4\n", "--cpus-per-task=8\n", "--mem=15259M\n",
        "--time=12\n", "#SBATCH --qos high\n#SBATCH -A lab\n"}) {
    CHECK_MESSAGE(says(usual[0], line), line);
  }
  CHECK_FALSE(std::filesystem::exists(dir / "out"));

  const Json told =
      print_scripts(dir,
                    "--gpus-per-node a40:4 --mem-per-cpu=1G sweeps/full.json --configs-per-task 6")
          .json()["scripts"][0];
  CHECK(says(told, "--array=0-3\n"));
  CHECK(says(told, "--time=52\n"));
  CHECK_FALSE(says(told, "--gres"));
  CHECK_FALSE(says(told, "--mem="));
}

TEST_CASE("each shape gets an array, and none passes MaxArraySize") {
  const TempDir dir;
  write_text(dir / "shapes.json",
             R"({"include": [{"ranks": 2}, {"ranks": 8, "nodes": 2}, {"ranks": 2, "tp": 2},
      {"ranks": 1, "backend": "cpu", "model": "1.3B"}]})");
  const Json scripts = print_scripts(dir, dir / "shapes.json").json()["scripts"];
  REQUIRE(scripts.size() == 3);
  CHECK(says(scripts[0], "--array=0-1\n"));
  CHECK(says(scripts[1], "--nodes=2\n"));
  CHECK(says(scripts[1], "--gres=gpu:4\n"));
  CHECK_FALSE(says(scripts[2], "--gres"));
  const std::string cpu = scripts[2];
  CHECK(std::stod(cpu.substr(cpu.find("--mem=") + 6)) * (1 << 20) > 16 * 1.3e9);

  const SweepDir many("true", 2500);
  CHECK(says(print_scripts(dir, many.file).json()["scripts"][0], "--array=0-1000\n"));

  write_text(dir / "no-ranks.json", R"({"matrix": {"tp": [1, 2]}})");
  CHECK(says(print_scripts(dir, dir / "no-ranks.json").err, "pass --ranks"));
  CHECK(print_scripts(dir, "sweeps/full.json --array=1-2").exit_code == 2);
}

TEST_CASE("sbatch's options keep the GPUs, and slips are refused") {
  const TempDir dir;
  const auto print = [&](const std::string& words) {
    return parorch_cli(
        words_of("submit sweeps/full.json --print --out") + Words{dir / "out"} + words_of(words),
        {{"PATH", dir.path()}});
  };
  CHECK(says(print("--output slurm-%j.out").err, "log is -o"));
  CHECK(says(print("--gres=lscratch:100").out, "--gres=lscratch:100,gpu:4\n"));
  CHECK_FALSE(says(print("--gres gpu:a40:4").out, "gpu:4"));
  CHECK_FALSE(says(print("--gpus-per-task=4").out, "--gres"));
  CHECK(says(print("-- --container-image x").out, "#SBATCH --container-image x\n"));
  const std::map<std::string, std::string> refused = {
      {"--gpus-per-task=1", "--gpus-per-node 4"},
      {"--stepz 5", "--steps?"},
      {"--micro_bach 2", "--micro-batch?"},
      {"--partiton a", "--partition?"},
      {"--dry-run", "--print"},
      {"--jobs 2", "--throttle"},
      {"--partition --account lab", "--partition needs a value"},
      {"--strict", "parorch sweep"},
      {"-- --qos high --print", "before --"}};
  for (const auto& item : refused) {
    const Finished finished = print(item.first);
    CHECK(finished.exit_code == 2);
    CHECK_MESSAGE(says(finished.err, item.second), finished.err);
  }
}

TEST_CASE("--project, --skip-oom and --hardware reach the jobs") {
  const TempDir dir;
  const Json script =
      print_scripts(dir, "sweeps/full.json --project --skip-oom --hardware hardware/A40.json")
          .json()["scripts"][0];
  CHECK(says(script, " --project --skip-oom --hardware /"));
  CHECK(says(script, "--gres=gpu:1\n"));
  CHECK(says(script, "--time=22\n"));
  CHECK(says(print_scripts(dir, "sweeps/full.json --project").err, "pass --hardware"));
  CHECK(print_scripts(dir, "sweeps/full.json --hardware nothing").exit_code == 2);
}

TEST_CASE("--each-node gives each node a job, and refuses what would fail on all") {
  const TempDir dir;
  const Json scripts =
      print_scripts(dir, "--each-node a,b --qos high comm --sizes 1MB --pairs --ranks 4")
          .json()["scripts"];
  REQUIRE(scripts.size() == 2);
  for (const char* line : {"--nodelist=b\n", "--exclusive\n", "--gres=gpu:4\n", "--qos high\n",
                           " comm --sizes 1MB --pairs --ranks=4 --backend=cuda\n"}) {
    CHECK_MESSAGE(says(scripts[1], line), line);
  }
  CHECK(says(print_scripts(dir, "--each-node a comm --dtype int32 --ranks 4").json()["scripts"][0],
             " comm --dtype=int32 --ranks=4 "));
  CHECK(print_scripts(dir, "--each-node a sweeps/full.json").exit_code == 0);
  CHECK(says(print_scripts(dir, "--each-node a sweep full").json()["scripts"][0], "--time=202\n"));
  const std::map<std::string, std::string> refused = {
      {"probe --ranks 4", "the nodes first"},
      {"a --ranks 4", "name what each node"},
      {"a probe", "give their number"},
      {"a probe --ranks 4 --steps 3", "takes no steps"},
      {"a probe --ranks 4 --pairs", "--pairs"},
      {"a comm --ranks 4 --sizes big", "--sizes"},
      {"a verify --ranks 4 --project", "does not go with"},
      {"a --model tiny --ranks 3 --tp 3", "does not divide"},
      {"a --model tiny --ranks 4 --nodes 2", "one by one"},
      {"all probe --ranks 4", "--partition"}};
  for (const auto& item : refused) {
    const Finished finished = print_scripts(dir, "--each-node " + item.first);
    CHECK(finished.exit_code == 2);
    CHECK_MESSAGE(says(finished.err, item.second), finished.err);
  }
}

TEST_CASE("a node that is drained, or that sbatch refuses, stands out and stops no other") {
  const SweepDir sweep("true", 1);
  mock(sweep, "sinfo", "echo a idle; echo b drained; echo c mixed");
  mock(sweep, "sbatch", "case $2 in */c.node.sbatch) echo too few GPUs >&2; exit 1;; esac; echo 7");
  mock(sweep, "squeue", "echo 7 7 PENDING");
  const auto submit = [&](const std::string& nodes) {
    return parorch_cli(
        sweep.arguments("submit") + words_of("--backend cpu -p x --each-node " + nodes),
        {{"PATH", sweep.path()}});
  };
  CHECK(column(submit("all").json()["nodes"], "/node") == Json{"a"});
  CHECK(says(submit("a").err, "queued or running already"));
  const Json found = parorch_cli({"report", sweep.out, "--json"}).json()["findings"];
  REQUIRE(column(found, "/kind") == Json{"missing", "failed", "failed"});
  CHECK(says(found[1]["text"], "drained"));
  CHECK(says(found[2]["text"], "too few GPUs"));
}

TEST_CASE("status quotes why a lost job was refused on its node") {
  const SweepDir sweep("true", 1);
  mock(sweep, "sbatch", "echo 7");
  mock(sweep, "squeue", "true");
  const Environment mocked = {{"PATH", sweep.path()}};
  REQUIRE(parorch_cli(sweep.arguments("submit") + words_of("--backend cpu"), mocked).exit_code ==
          0);
  write_text(sweep.out + "/slurm/1/7_0.log", "starting\nparorch: libnccl.so.2 is missing\n");
  CHECK(says(parorch_cli({"status", sweep.out}, mocked).out, "7_0.log: parorch: libnccl.so.2 is"));
}

TEST_CASE("a config whose ranks shared a GPU is sent again") {
  const SweepDir sweep("true", 1);
  for (const char* gpus : {"0", "0,1"}) {
    const Words keys = words_of("--backend cuda --ranks 2");
    REQUIRE(parorch_cli(sweep.arguments() + keys + Words{"--retry", "ok"},
                        {{"CUDA_VISIBLE_DEVICES", gpus}})
                .exit_code == 0);
    const Finished sent =
        parorch_cli(sweep.arguments("submit") + keys + Words{"--print"}, {{"PATH", sweep.path()}});
    CHECK_MESSAGE(says(sent.err, std::string(gpus) == "0" ? "1 to send" : "0 to send"), sent.err);
  }
}

TEST_CASE("another cluster's queue is asked, and --output is written without a merge job") {
  const SweepDir sweep("true", 1);
  mock(sweep, "sbatch", "case $2 in *merge.sbatch) exit 1;; esac; echo '7;far'");
  mock(sweep, "squeue",
       "case $* in *--clusters=far*) echo 'CLUSTER: far'; echo 7 7_0 PENDING;; esac");
  const auto submit = [&](const std::string& words) {
    return parorch_cli(sweep.arguments("submit") + words_of("--backend cpu " + words) +
                           Words{"--output", sweep / "all.json"},
                       {{"PATH", sweep.path()}});
  };
  CHECK(says(submit("-M far --time-min 30 --gpu-bind closest").err, "run: parorch merge"));
  const std::string merge = read_text(sweep.out + "/slurm/1/merge.sbatch");
  CHECK(says(merge, "-M far"));
  CHECK_FALSE(says(merge, "--time-min"));
  CHECK_FALSE(says(merge, "--gpu-bind"));
  CHECK(says(submit("-M far").err, "1 are queued"));
  const Json done = sweep.run(words_of("--backend cpu")).json();
  CHECK(submit("-M far").json()["arrays"].empty());
  CHECK(Json::parse(read_text(sweep / "all.json")) == done);
}

}  // namespace
}  // namespace parorch::test
