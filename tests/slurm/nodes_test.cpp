// Groups that span both nodes of the test cluster.
#include <doctest/doctest.h>

#include <csignal>
#include <fstream>
#include <nlohmann/json.hpp>
#include <thread>

#include "tests/slurm/cluster.hpp"
#include "tests/support/sweeps.hpp"

namespace parorch::test {
namespace {

constexpr const char* kModel = "tests/data/reference/gpt2-tiny";

/// parorch inside an allocation of both nodes, which `options` shape further.
Words allocated(const std::string& options, const TempDir& folder, const std::string& arguments) {
  return words_of("salloc --quiet --nodes=2 " + options) + Words{built("parorch")} +
         words_of(arguments) + Words{"--nodes", "2", "--json", "--out", folder / "out"};
}

/// Four ranks that each leave a child which is hard to end, and then run `script` in `folder`.
Words brood(const TempDir& folder, const std::string& script) {
  return allocated("", folder, "exec --ranks 4 --timeout 120") + Words{"--", "sh", "-c", R"(
cd "$0"; trap '' TERM
setsid sleep 300 & echo $! $$ $PPID >>pids
until [ $(wc -l <pids) = 4 ]; do sleep 0.05; done
)" + script + "\nexec sleep 300",
                                                                       folder.path()};
}

bool brood_is_gone(const TempDir& folder) {
  std::ifstream pids(folder / "pids");
  int count = 0;
  for (std::string pid; pids >> pid; ++count) {
    if (!read_text("/proc/" + pid + "/cmdline").empty()) return false;
  }
  return count > 0;
}

}  // namespace

TEST_CASE("each node binds its own ranks") {
  const SlurmCluster* cluster = SlurmCluster::get();
  if (cluster == nullptr) return;
  const TempDir folder;
  const auto run = [&](const std::string& flags) {
    return cluster->run(allocated("", folder, "exec --ranks 4 " + flags) + Words{"--", "true"},
                        {{"HWLOC_SYNTHETIC", "package:2 [numa] core:4 pu:1"}});
  };
  const Json binding = run("--bind auto").json()["binding"];
  for (int rank = 0; rank < 4; ++rank) {
    CHECK(binding[rank]["host"] == (rank < 2 ? "n1" : "n2"));
    CHECK(binding[rank]["cores"] == (rank % 2 == 0 ? "0-3" : "4-7"));
  }
  CHECK(says(run("--bind-cores 0-9").json()["error"], "only the CPUs 0-7"));
}

TEST_CASE("an own launcher runs once on each node, and its rank is blamed with its host") {
  const SlurmCluster* cluster = SlurmCluster::get();
  if (cluster == nullptr) return;
  const TempDir folder;
  const Words launcher = {"--", "sh", "-c", R"(
for local in $(seq 0 $((PET_NPROC_PER_NODE - 1))); do
  RANK=$((NODE_RANK * 2 + local)) LOCAL_RANK=$local WORLD_SIZE=$((PET_NNODES * 2)) python3 -c '
import os, time
time.sleep(1 if os.environ["RANK"] == "3" else 300)
{}["layer"]' &
done
wait)"};
  const Json record =
      cluster->run(allocated("", folder, "exec --ranks 4 --launcher own") + launcher).json();
  CHECK(says(record["error"], "KeyError"));
  CHECK(record["failure"]["rank"] == 3);
  CHECK(record["failure"]["host"] == "n2");
}

TEST_CASE("tp2 pp2 across two nodes trains the reference model") {
  const SlurmCluster* cluster = SlurmCluster::get();
  if (cluster == nullptr) return;
  const TempDir folder;
  const std::string model = kModel;
  const Json record =
      cluster
          ->run(allocated(
              "", folder,
              "run --backend cpu --tp 2 --pp 2 --steps 5 --warmup 0 --global-batch 8 --seq 32 "
              "--lr 1e-3 --weight-decay 0.1 --model " +
                  model + " --tokens " + model + "/tokens.bin"))
          .json();
  REQUIRE_MESSAGE(record.at("status") == "ok", record.dump());
  CHECK(record.at("machine").at("hosts") == Json{"n1", "n2"});
  const Json plain = Json::parse(read_text(model + "/expected.json")).at("cases").at("plain");
  for (std::size_t step = 0; step < 5; ++step) {
    const auto at = [&](const Json& of, const char* name) {
      return of.at(name).at(step).get<double>();
    };
    CHECK(std::abs(at(record, "loss") - at(plain, "loss")) < 2e-5);
    CHECK(std::abs(at(record, "grad_norm") / at(plain, "grad_norm") - 1) < 1e-4);
  }
}

TEST_CASE("collectives run within and across two nodes") {
  const SlurmCluster* cluster = SlurmCluster::get();
  if (cluster == nullptr) return;
  const TempDir folder;
  const Finished done = cluster->run(
      allocated("", folder, "comm tests/data/comm/older.yaml --backend cpu --ranks 4"));
  REQUIRE_MESSAGE(done.exit_code == 0, done.err);
  Json groups = Json::object();
  for (const Json& record : done.json()) {
    groups[record.at("group").get<std::string>()].push_back(record.at("members"));
    CHECK(record.at("verified") == true);
    CHECK(record.at("pretend_nodes") == false);
    CHECK(record.at("machine").at("hosts") == Json{"n1", "n2"});
  }
  CHECK(groups.at("within_node") == Json{{0, 1}, {2, 3}});
  CHECK(groups.at("across_node") == Json{{0, 2}, {1, 3}});
}

TEST_CASE("a built-in rank that is killed or hangs on the second node is named") {
  const SlurmCluster* cluster = SlurmCluster::get();
  if (cluster == nullptr) return;
  for (const auto& [fault, status] :
       {std::pair("kill@3:1", "crash"), {"hang@3:1 --stall-timeout 5", "timeout"}}) {
    const TempDir folder;
    const std::string keys = "run --backend cpu --model tiny --tp 2 --pp 2 --fault ";
    const Json record = cluster->run(allocated("", folder, keys + fault)).json();
    INFO(record.at("error").dump());
    CHECK(record.at("status") == status);
    CHECK(record.at("failure").at("rank") == 3);
    CHECK(record.at("failure").at("host") == "n2");
  }
}

TEST_CASE("each node's ranks get all that the job holds there, and logs come back byte for byte") {
  const SlurmCluster* cluster = SlurmCluster::get();
  if (cluster == nullptr) return;
  constexpr const char* kScript =
      "echo $SLURMD_NODENAME $GROUP_RANK $LOCAL_RANK/$LOCAL_WORLD_SIZE $MASTER_ADDR "
      "$CUDA_VISIBLE_DEVICES $SLURM_CPUS_ON_NODE \"$0\"; cat \"$1\"";
  for (const char* options :
       {"--gres=gpu:2 --ntasks-per-node=1 --cpus-per-task=6 --mem=1000 env SLURM_LABELIO=1",
        "--gpus=6 --ntasks-per-node=1 --cpus-per-task=6",
        "--ntasks-per-node=2 --gpus-per-task=1 --cpus-per-task=3 --mem-per-cpu=100",
        "--gpus-per-node=2 --ntasks-per-node=6 srun --nodes=1 --ntasks=1"}) {
    const TempDir folder;
    const Finished finished = cluster->run(
        allocated(options, folder, "exec --ranks 4") +
        Words{"--", "sh", "-c", kScript, "a 'b' $(c)", std::string(kModel) + "/model.safetensors"});
    INFO(std::string(options), finished.err);
    const Json record = finished.json();
    REQUIRE(record.at("status") == "ok");
    const std::string logs = folder / ("out/" + record.at("logs").get<std::string>());
    CHECK(read_text(logs + "/rank0.log").starts_with("n1 0 0/2 127.0.0.1 0,1 6 "));
    const std::string log = read_text(logs + "/rank3.log");
    const std::size_t first_line = log.find('\n') + 1;
    CHECK(log.substr(0, first_line) == "n2 1 1/2 127.0.0.1 0,1 6 a 'b' $(c)\n");
    const bool intact =
        log.substr(first_line) == read_text(std::string(kModel) + "/model.safetensors");
    CHECK(intact);
  }
}

TEST_CASE("a group on two nodes is one step") {
  const SlurmCluster* cluster = SlurmCluster::get();
  if (cluster == nullptr) return;
  const TempDir folder;
  const Finished finished = cluster->run(
      allocated("", folder, "exec --ranks 4") +
      Words{"--", "sh", "-c", "echo $SLURM_STEP_ID $SLURM_STEP_NODELIST >>$0", folder / "steps"});
  CHECK(finished.json().at("status") == "ok");
  CHECK(read_text(folder / "steps") == "0 n[1-2]\n0 n[1-2]\n0 n[1-2]\n0 n[1-2]\n");
}

TEST_CASE("a keeper that is killed is missed at once, and its node is named") {
  const SlurmCluster* cluster = SlurmCluster::get();
  if (cluster == nullptr) return;
  const TempDir folder;
  const Json record =
      cluster
          ->run(allocated("", folder, "exec --ranks 2 --timeout 120") +
                Words{"--", "sh", "-c", "[ $RANK = 0 ] || kill -KILL $PPID; exec sleep 300"})
          .json();
  CHECK(says(record.at("error"), "lost node n2: parorch-keeper exited"));
  CHECK(record.at("failure").at("host") == "n2");
}

TEST_CASE("several nodes are refused under a Slurm that is too old") {
  const TempDir folder;
  write_text(folder / "scontrol", "#!/bin/sh\necho slurm 21.08.5\n");
  std::filesystem::permissions(folder / "scontrol", std::filesystem::perms::owner_all);
  const Finished refused = parorch_cli(
      words_of("exec --ranks 2 --nodes 2 --out") + Words{folder / "out", "--", "/bin/true"},
      {{"PATH", folder.path()}, {"SLURM_JOB_ID", "7"}});
  CHECK(refused.exit_code == 2);
  CHECK(says(refused.err, "22.05 or later, and this is 21.08.5"));
}

TEST_CASE("a rank killed on the second node is named, with nothing left running") {
  const SlurmCluster* cluster = SlurmCluster::get();
  if (cluster == nullptr) return;
  const TempDir folder;
  const Json record = cluster->run(brood(folder, "[ $RANK != 2 ] || kill -KILL $$")).json();
  CHECK(record.at("status") == "crash");
  CHECK(record.at("failure").at("rank") == 2);
  CHECK(record.at("failure").at("host") == "n2");
  CHECK(brood_is_gone(folder));
}

TEST_CASE("the ranks of every node die with parorch") {
  const SlurmCluster* cluster = SlurmCluster::get();
  if (cluster == nullptr) return;
  for (const int signal : {SIGTERM, SIGKILL}) {
    const TempDir folder;
    Words command = brood(folder, "touch up");
    // The allocation outlasts parorch, so that it is not Slurm that cleans up.
    const Words shell = {"sh", "-c",
                         "\"$@\" & echo $! >\"$0/parorch\"; wait $!; echo $? >\"$0/code\"\n"
                         "until [ -e \"$0/checked\" ]; do sleep 0.1; done",
                         folder.path()};
    command.insert(std::ranges::find(command, built("parorch")), shell.begin(), shell.end());
    Child allocation(cluster->inside(command));
    REQUIRE(eventually([&] { return std::filesystem::exists(folder / "up"); }));
    kill(std::stoi(read_text(folder / "parorch")), signal);
    CHECK(eventually([&] { return brood_is_gone(folder); }));
    write_text(folder / "checked", "");
    CHECK(allocation.wait().out.empty());
    CHECK(read_text(folder / "code") == std::to_string(128 + signal) + "\n");
  }
}

TEST_CASE("a node that Slurm takes away is named") {
  if (SlurmCluster::get() == nullptr) return;
  const SlurmCluster cluster;
  const TempDir folder;
  Words command =
      allocated("--no-kill", folder, "exec --ranks 2 --timeout 120") +
      Words{"--", "sh", "-c", "echo $$ $PPID >>\"$0/pids\"; touch \"$0/$RANK\"; exec sleep 300",
            folder.path()};
  Child allocation(cluster.inside(command));
  REQUIRE(eventually([&] {
    return std::filesystem::exists(folder / "0") && std::filesystem::exists(folder / "1");
  }));
  cluster.run(words_of("scontrol update NodeName=n2 State=DOWN Reason=test"));
  const Finished finished = allocation.wait();
  const Json record = finished.json();
  INFO(record.at("error").dump());
  CHECK(record.at("status") == "crash");
  CHECK(says(record.at("error"), "lost node n2"));
  CHECK(record.at("failure").at("host") == "n2");
  CHECK(record.at("failure").at("rank").is_null());
  CHECK(eventually([&] { return brood_is_gone(folder); }));
}

TEST_CASE("several nodes are refused without an allocation of that many") {
  const TempDir folder;
  const Words exec = {built("parorch"), "exec",         "--ranks", "2",   "--nodes", "2",
                      "--out",          folder / "out", "--",      "true"};
  const Finished outside = Child(Words{"env", "-u", "SLURM_JOB_ID"} + exec).wait();
  CHECK(outside.exit_code == 2);
  CHECK(says(outside.err, "salloc --nodes 2"));
  const SlurmCluster* cluster = SlurmCluster::get();
  if (cluster == nullptr) return;
  const Finished small = cluster->run(words_of("salloc --nodes=1") + exec);
  CHECK(small.exit_code == 2);
  CHECK(says(small.err, " has 1"));
}

}  // namespace parorch::test
