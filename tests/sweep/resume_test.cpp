// A sweep loses nothing and does nothing twice.
#include <doctest/doctest.h>

#include <csignal>
#include <list>

#include "tests/support/sweeps.hpp"

namespace parorch::test {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTally = "printf $1 >> ran";

TEST_CASE("the same command resumes, and an edited sweep runs only what is new") {
  const SweepDir sweep(kTally, 2);
  const Words output = {"--output", sweep / "all.json"};
  write_text(output[1], R"([{"mine": true}])");
  const Json first = sweep.run(output).json();
  sweep.write_shell_sweep(kTally, 3);
  const Json second = sweep.run(output + Words{"--timeout", "99"}).json();
  CHECK(read_text(sweep / "ran") == "012");
  CHECK(second[1] == first[1]);
  CHECK(says(sweep.run({}, {{"NCCL_ALGO", "Tree"}}).err, "records made with nccl_settings"));
  CHECK(sweep.results().size() == 3);
  CHECK(Json::parse(read_text(output[1])) ==
        Json{{{"mine", true}}, second[0], second[1], second[2]});

  write_text(sweep.out + "/" + first[1]["logs"].get<std::string>() + "/record.json", "{\"sche");
  write_text(sweep.out + "/results.json", "[{");
  CHECK(says(sweep.run().err, "record.json is not valid JSON"));
  CHECK(read_text(sweep / "ran") == "0121");
  CHECK(sweep.results().size() == 3);
}

TEST_CASE("retries keep the earlier attempts") {
  const SweepDir sweep(
      "printf $1 >> ran; test -e mended || case $1 in 1) exit 3;; 2) exec sleep 600;; esac", 3);
  const Json first = sweep.run(words_of("--timeout 1.5 --retries 1")).json();
  CHECK(column(first, "/status") == Json{"ok", "crash", "timeout"});
  CHECK(read_text(sweep / "ran") == "0122");

  write_text(sweep / "mended", "");
  const Json second = sweep.run(words_of("--retry oom,timeout")).json();
  CHECK(column(second, "/status") == Json{"ok", "crash", "ok"});
  CHECK(column(second[2]["attempts"], "/status") == Json{"timeout", "timeout"});
  CHECK(sweep.results().size() == 3);
  CHECK(parorch_cli({"merge", sweep.out}).json() == sweep.results());
}

TEST_CASE("records of another release or machine open, and are not taken as done") {
  const SweepDir sweep(read_text("tests/data/results/schema1.sweep"));
  fs::copy("tests/data/results/schema1", sweep.out, fs::copy_options::recursive);
  const Json stored = sweep.results();
  REQUIRE(stored.size() == 3);
  CHECK(parorch_cli({"merge", sweep.out}).json() == stored);
  const Json status = parorch_cli({"status", sweep.out, "--json"}).json();
  CHECK(column(status["configs"], "/status") == Json{"ok", "OOM", "invalid"});

  const Finished run = sweep.run();
  CHECK(says(run.err, "another build"));
  CHECK(column(run.json(), "/id") == column(status["configs"], "/id"));
  const Json results = sweep.results();
  CHECK(results.size() == 5);
  for (const Json& record : stored)
    CHECK(std::find(results.begin(), results.end(), record) != results.end());
}

TEST_CASE("a signal stops a sweep, and the config under way is not recorded") {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGKILL}) {
    const SweepDir sweep("test $1 = 0 || test -e began || { touch began; exec sleep 600; }", 3);
    const auto states = [&] {
      return column(parorch_cli({"status", sweep.out, "--json"}).json()["configs"], "/state");
    };
    Child child(Words{built("parorch")} + sweep.arguments());
    REQUIRE(eventually([&] { return fs::exists(sweep / "began"); }));
    CHECK(states() == Json{"done", "running", "waiting"});
    kill(child.pid(), signal);
    CHECK(child.wait().exit_code == 128 + signal);
    CHECK(states() == Json{"done", "lost", "lost"});
    CHECK(column(sweep.results(), "/status") == Json{"ok"});
    CHECK(column(sweep.run().json(), "/attempts") == Json(std::vector(3, Json::array())));
  }
}

TEST_CASE("a full disk or an unwritable folder is an error that damages nothing") {
  const SweepDir sweep(kTally, 1);
  const Json before = sweep.run().json();
  sweep.write_shell_sweep(kTally, 3);
  // No file may grow past 1 kB, which is less than a record; the pipe spares the messages.
  const Words limited = {"bash", "-c",
                         R"(set -o pipefail; (ulimit -f 1; exec "$@" 2>&1 >/dev/null) | cat)",
                         "bash", built("parorch")};
  const Finished full = Child(limited + sweep.arguments()).wait();
  CHECK(full.exit_code == 1);
  CHECK(says(full.out, "record.json: File too large"));
  CHECK(read_text(sweep / "ran") == "01");
  CHECK(sweep.results() == before);
  CHECK(sweep.run().json().size() == 3);

  const Finished blocked = parorch_cli({"sweep", sweep.file, "--out", sweep.file + "/below"});
  CHECK(blocked.exit_code == 2);
  CHECK(says(blocked.err, "cannot write in the folder"));
}

TEST_CASE("16 shards write to one folder at once") {
  const SweepDir sweep("printf x >> ran", 48);
  std::list<Child> shards;
  for (int shard = 0; shard < 16; ++shard) {
    shards.emplace_back(
        Words{built("parorch")} + sweep.arguments() +
        Words{"--shard", std::to_string(shard) + "/16", "--output", sweep / "all.json"});
  }
  for (Child& shard : shards)
    CHECK(column(shard.wait().json(), "/status") == Json{"ok", "ok", "ok"});
  CHECK(read_text(sweep / "ran").size() == 48);
  CHECK(sweep.results().size() == 48);
  CHECK(parorch_cli({"merge", sweep / "all.json"}).json() == sweep.results());
}

TEST_CASE("--jobs runs configs side by side on their own GPUs and cores") {
  // Each waits for the other, so they end only if they run at once.
  const SweepDir sweep(
      "echo $CUDA_VISIBLE_DEVICES > gpus$1; grep Cpus_allowed_list /proc/self/status > cores$1;"
      "until test -e cores0 -a -e cores1; do sleep 0.05; done",
      2);
  if (SweepDir(kTally, 1).run().json()[0]["machine"]["usable_cores"] < 2)
    return skip("there is only one core");
  if (fs::exists("/dev/nvidiactl")) return skip("pretend GPUs need a machine without a driver");
  const Finished run =
      sweep.run(words_of("--jobs 2 --timeout 60"), {{"CUDA_VISIBLE_DEVICES", "1,0"}});
  CHECK(column(run.json(), "/status") == Json{"ok", "ok"});
  CHECK(column(run.json(), "/neighbours") == Json{1, 1});
  CHECK(read_text(sweep / "gpus0") + read_text(sweep / "gpus1") == "1\n0\n");
  CHECK(read_text(sweep / "cores0") != read_text(sweep / "cores1"));
}

TEST_CASE("records that were merged in outlast a resume and another merge") {
  const SweepDir sweep(kTally, 1);
  REQUIRE(sweep.run().exit_code == 0);
  parorch_cli({"sweep", sweep.file, "--out", sweep / "other"});
  parorch_cli({"merge", sweep / "other", "--out", sweep.out});
  const Json both = sweep.results();
  CHECK(both.size() == 2);
  sweep.run();
  parorch_cli({"merge", sweep.out + "/runs", "--out", sweep.out});
  CHECK(sweep.results() == both);
  sweep.run(words_of("--retry ok"));
  CHECK(sweep.results().size() == 2);
}

TEST_CASE("a config runs again when its model or tokens have changed") {
  const SweepDir sweep(kTally, 1);
  fs::copy("tests/data/reference/llama-pad", sweep / "model");
  const Words flags = {"--model", sweep / "model", "--tokens", sweep / "model/tokens.bin"};
  const auto runs_again = [&] { return says(sweep.run(flags).err, "have changed"); };
  sweep.run(flags);
  CHECK_FALSE(runs_again());
  Json config = Json::parse(read_text(sweep / "model/config.json"));
  config["rms_norm_eps"] = 0.5;
  write_text(sweep / "model/config.json", config.dump());
  CHECK(runs_again());
  for (const char* name : {"model/model.safetensors", "model/tokens.bin"}) {
    fs::last_write_time(sweep / name, fs::last_write_time(sweep / name) - std::chrono::hours(1));
    CHECK(runs_again());
  }
  CHECK(read_text(sweep / "ran") == "0000");
  CHECK(sweep.results().size() == 1);
}

}  // namespace
}  // namespace parorch::test
