// Sweeps as arrays on the real Slurm.
#include <doctest/doctest.h>

#include "tests/slurm/cluster.hpp"
#include "tests/support/sweeps.hpp"

namespace parorch::test {
namespace {

namespace fs = std::filesystem;

Json parorch_json(const SlurmCluster& cluster, const Words& arguments) {
  const Finished run = cluster.run(Words{built("parorch")} + arguments);
  REQUIRE_MESSAGE(run.exit_code == 0, run.err);
  return run.json();
}

TEST_CASE("an array runs a sweep and merges it, with odd paths and values as text") {
  const SlurmCluster* cluster = SlurmCluster::get();
  if (cluster == nullptr) return;
  const SweepDir sweep(R"({"defaults": {"model": "tiny", "ranks": 2, "steps": 2}, "include": [
      {"backend": "cpu", "strategy": "zero3"}, {"backend": "cpu", "tp": 2}, {"tp": 3},
      {"command": ["sh", "-c", "echo \"$ODD|$LOADED|$CUDA_VISIBLE_DEVICES\""]}]})");
  std::string odd = "a b'c\"d $(touch pwned) `e` %j #f";
  SUBCASE("without a backslash") {}
  SUBCASE("with one, which changes how Slurm reads a path") { odd += "\\g"; }
  const std::string out = sweep / odd;
  const Words submit = {"submit",   sweep.file,    "--json", "--out",      out,
                        "--output", out + ".json", "--env",  "ODD=" + odd, "--partition",
                        "test",     "--comment",   odd,      "--setup",    "export LOADED=yes",
                        "--hold"};
  const Json sent = parorch_json(*cluster, submit);
  REQUIRE(column(sent["arrays"], "/tasks") == Json{2, 1});
  const std::string merge_job = sent["merge_job_id"];
  CHECK(cluster->run({"squeue", "-h", "-o", "%k", "-j", merge_job}).out == odd + "\n");
  CHECK(parorch_json(*cluster, {"status", out, "--json"})["waiting"] == 3);
  CHECK(parorch_json(*cluster, submit)["arrays"].empty());

  write_text(sweep.file, "edited after it was sent");
  for (const std::string id : column(sent["arrays"], "/job_id"))
    cluster->run({"scontrol", "release", id});
  cluster->run({"scontrol", "release", merge_job});
  REQUIRE(cluster->wait_until_idle());

  const Json status = parorch_json(*cluster, {"status", out, "--json"});
  CHECK(column(status["configs"], "/status") == Json{"ok", "ok", "invalid", "ok"});
  const Json records = Json::parse(read_text(out + ".json"));
  CHECK(records.size() == 4);
  CHECK(says(read_text(out + "/report.html"), "4 records: 3 ok, 1 invalid"));
  CHECK(records == Json::parse(read_text(out + "/results.json")));
  for (const Json& record : records) {
    if (record["engine"] != "sh") continue;
    CHECK(says(read_text(out + "/" + record["logs"].get<std::string>() + "/rank0.log"),
               odd + "|yes|0,1\n"));
  }
  CHECK_FALSE(fs::exists("pwned"));
}

TEST_CASE("a cancelled and a requeued task lose nothing and record no crash") {
  const SlurmCluster* cluster = SlurmCluster::get();
  if (cluster == nullptr) return;
  // Two tasks, each of which finishes a config and then sits in its second one, the first time.
  const SweepDir sweep(
      "echo >> ran$1; test $1 -lt 2 || test -e began$1 || { touch began$1; exec sleep 600; }", 4);
  const Words submit = sweep.arguments("submit") + words_of("--backend cpu --configs-per-task 2");
  const auto states = [&] {
    return column(parorch_json(*cluster, {"status", sweep.out, "--json"})["configs"], "/state");
  };
  const std::string job = parorch_json(*cluster, submit)["arrays"][0]["job_id"];
  REQUIRE(eventually([&] { return fs::exists(sweep / "began2") && fs::exists(sweep / "began3"); }));
  CHECK(states() == Json{"done", "done", "running", "running"});

  cluster->run({"scancel", job + "_0"});
  cluster->run({"scontrol", "requeue", job + "_1"});
  REQUIRE(eventually([&] { return states() == Json{"done", "done", "lost", "waiting"}; }));
  // Slurm would let it wait for two minutes, and kills one that restarts within the same second.
  cluster->run({"scontrol", "update", "JobId=" + job + "_1", "StartTime=now+3"});
  CHECK(column(parorch_json(*cluster, submit)["arrays"], "/configs") == Json{1});
  REQUIRE(cluster->wait_until_idle(240));

  CHECK(column(sweep.results(), "/status") == Json(Words(4, "ok")));
  CHECK(column(sweep.results(), "/attempts") == Json(std::vector(4, Json::array())));
  CHECK(read_text(sweep / "ran0") + read_text(sweep / "ran1") == "\n\n");
  CHECK(parorch_json(*cluster, submit)["arrays"].empty());
}

TEST_CASE("a sweep that is preempted with a grace time resumes, with no false record") {
  const SlurmCluster* cluster = SlurmCluster::get();
  if (cluster == nullptr) return;
  // In the second config, the first time, one rank dies of SIGTERM and one answers it with exit 0.
  const SweepDir sweep(
      "echo >> ran$1; test $1 = 0 || test -e began$RANK || "
      "{ test $RANK = 0 || trap 'exit 0' TERM; touch began$RANK; sleep 600 & wait; }",
      2);
  const Words flags = words_of("--backend cpu --nodes 2 --ranks 2 --configs-per-task 2");
  const std::string job =
      parorch_json(*cluster, sweep.arguments("submit") + flags)["arrays"][0]["job_id"];
  REQUIRE(eventually([&] { return fs::exists(sweep / "began0") && fs::exists(sweep / "began1"); }));
  CHECK(cluster->run(words_of("srun --partition=urgent --nodes=2 --exclusive true")).exit_code ==
        0);
  CHECK(column(parorch_json(*cluster, {"status", sweep.out, "--json"})["configs"], "/state") ==
        Json{"done", "waiting"});
  cluster->run({"scontrol", "update", "JobId=" + job + "_0", "StartTime=now+3"});
  REQUIRE(cluster->wait_until_idle(240));
  CHECK(column(sweep.results(), "/status") == Json{"ok", "ok"});
  CHECK(column(sweep.results(), "/attempts") == Json(std::vector(2, Json::array())));
  CHECK(read_text(sweep / "ran0") == "\n\n");
  CHECK(read_text(sweep / "ran1") == "\n\n\n\n");
}

TEST_CASE("SBATCH variables give defaults, and do not overrule the script") {
  const SlurmCluster* cluster = SlurmCluster::get();
  if (cluster == nullptr) return;
  const SweepDir sweep("true", 2);
  const Environment env = {{"SBATCH_ARRAY_INX", "5"},     {"SBATCH_TIMELIMIT", "1"},
                           {"SBATCH_GRES", "gpu:3"},      {"SBATCH_MEM_PER_CPU", "1"},
                           {"SBATCH_JOB_NAME", "theirs"}, {"SBATCH_PARTITION", "urgent"},
                           {"SBATCH_WAIT", "1"},          {"SBATCH_ACCOUNT", "lab"}};
  const Finished sent =
      cluster->run(Words{built("parorch")} + sweep.arguments("submit") +
                       words_of("--backend cpu --hold -p test -t 30 --mem 2G -J ours"),
                   env);
  REQUIRE_MESSAGE(sent.exit_code == 0, sent.err);
  const std::string job = sent.json()["arrays"][0]["job_id"];
  CHECK(cluster->run({"squeue", "-h", "-o", "%K %l %b %m %j %P %a", "-j", job}).out ==
        "0-1 30:00 N/A 2G ours test lab\n");
  cluster->run({"scancel", job, sent.json()["merge_job_id"]});
  REQUIRE(cluster->wait_until_idle());
}

TEST_CASE("the templates run a sweep") {
  const SlurmCluster* cluster = SlurmCluster::get();
  if (cluster == nullptr) return;
  const SweepDir sweep("true", 6);
  const auto send = [&](const std::string& name, const Words& options, const Words& flags) {
    const Words sbatch = {"sbatch", "--chdir", sweep.path()};
    const Words script = {"slurm/" + name + ".sbatch", sweep.file, "--out", name};
    CHECK(cluster->run(sbatch + options + script + flags, {{"PARORCH", built("parorch")}})
              .exit_code == 0);
  };
  send("array", {"--array=0-1"}, {});
  send("job", {}, {});
  send("nodes", {"--gres=gpu:1"}, {"--seed", "0"});
  REQUIRE(cluster->wait_until_idle());
  const auto results = [&](const std::string& name) {
    return Json::parse(read_text(sweep / name + "/results.json"));
  };
  CHECK(column(results("array"), "/status") == Json(Words(6, "ok")));
  CHECK(column(results("job"), "/status") == Json(Words(6, "ok")));
  CHECK(results("nodes")[0]["machine"]["hosts"] == Json{"n1", "n2"});
}

}  // namespace
}  // namespace parorch::test
