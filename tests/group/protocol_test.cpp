// What ranks are told, what they may say, and the stalls that their heartbeats explain.
#include <doctest/doctest.h>

#include "common/base/error.hpp"
#include "tests/group/run_group.hpp"

namespace parorch::test {
namespace {

/// Ranks 0 and 2 wait in an all-reduce of step 4, and rank 1 does `stuck` instead.
GroupOutcome stall_with(const std::string& stuck) {
  const TempDir folder;
  GroupSpec spec = python_ranks(folder, 3, R"(
def beat(where, waiting):
    send("progress", phase="train", step=4, ticks=9, waiting=waiting, where=where)
    print("still here")
    time.sleep(0.1)
barrier()
beat("all-reduce", True)
while True:
    if rank == 1: )" + stuck + R"(
    else: beat("all-reduce", True)
)");
  spec.stall_timeout_s = 2.5;
  return run_group(spec);
}

}  // namespace

TEST_CASE("NCCL's defaults give way to the user's values") {
  const auto seen = [](const std::map<std::string, std::string>& env) {
    const TempDir folder;
    GroupSpec spec =
        shell_ranks(folder, 1, "echo $NCCL_GRAPH_REGISTER/$TORCH_NCCL_ASYNC_ERROR_HANDLING");
    spec.env = env;
    run_group(spec);
    return read_text(folder / "rank0.log");
  };
  CHECK(seen({}) == "0/1\n");
  CHECK(seen({{"NCCL_GRAPH_REGISTER", "1"}, {"TORCH_NCCL_ASYNC_ERROR_HANDLING", "3"}}) == "1/3\n");
  CHECK(seen({{"NCCL_ASYNC_ERROR_HANDLING", "0"}}) == "0/\n");
}

TEST_CASE("what NCCL has logged survives a rank that is killed") {
  const TempDir folder;
  GroupSpec spec = python_ranks(folder, 1, R"(
import ctypes
ctypes.CDLL(None).puts(b"NCCL WARN the last words")
os.kill(os.getpid(), 9)
)");
  // Python then leaves the C library's buffer as any other program has it.
  spec.env = {{"NCCL_DEBUG", "WARN"}, {"PYTHONUNBUFFERED", ""}};
  CHECK(run_group(spec).status == Status::crash);
  CHECK(read_text(folder / "rank0.log") == "NCCL WARN the last words\n");
}

TEST_CASE("ranks get torchrun's environment, and words as they are") {
  const TempDir folder;
  setenv("TORCHELASTIC_USE_AGENT_STORE", "True", 1);
  GroupSpec spec = python_ranks(folder, 2, R"(
with socket.socket() as server:
    if rank == 0: server.bind((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
send("report", figures={**os.environ, "word": os.fsencode(sys.argv[2]).hex(), "input": sys.stdin.read(),
                        "mode": os.stat(os.path.dirname(os.environ["PARORCH_SOCKET"])).st_mode & 0o777})
)");
  spec.command.emplace_back("$(a) \xff");
  spec.env = {{"MINE", "a 'b'"}};
  GroupSpec sharing = spec;
  sharing.share_gpus = true;
  const std::vector<GroupOutcome> outcomes = run_groups({spec, sharing});
  unsetenv("TORCHELASTIC_USE_AGENT_STORE");

  REQUIRE_MESSAGE(outcomes[0].status == Status::ok, outcomes[0].error);
  const Json& env = outcomes[0].ranks.at(1).figures;
  const Json expected = {
      {"RANK", "1"},       {"LOCAL_RANK", "1"}, {"WORLD_SIZE", "2"},      {"LOCAL_WORLD_SIZE", "2"},
      {"GROUP_RANK", "0"}, {"MINE", "a 'b'"},   {"word", "2428612920ff"}, {"input", ""},
      {"mode", 0700}};
  for (const auto& entry : expected.items()) CHECK(env.at(entry.key()) == entry.value());
  CHECK(!env.contains("TORCHELASTIC_USE_AGENT_STORE"));
  CHECK(!env.contains("NCCL_HOSTID"));
  const std::vector<RankReport>& sharers = outcomes[1].ranks;
  CHECK(sharers.at(0).figures.at("NCCL_HOSTID") != sharers.at(1).figures.at("NCCL_HOSTID"));
  CHECK(sharers.at(0).figures.at("MASTER_PORT") != env.at("MASTER_PORT"));
}

TEST_CASE("a scratch folder too long for a socket is no obstacle") {
  const TempDir folder;
  const std::string scratch = folder / std::string(120, 's');
  std::filesystem::create_directory(scratch);
  const char* usual = getenv("TMPDIR");
  const std::string restore = usual == nullptr ? "/tmp" : usual;
  setenv("TMPDIR", scratch.c_str(), 1);
  const GroupOutcome outcome = run_group(python_ranks(folder, 2, "barrier()"));
  setenv("TMPDIR", restore.c_str(), 1);
  CHECK(outcome.status == Status::ok);
}

TEST_CASE("a command that cannot run is refused before anything starts") {
  const TempDir folder;
  const auto refusal = [&](const std::string& text, bool executable) -> std::string {
    write_text(folder / "program", text);
    std::filesystem::permissions(folder / "program",
                                 std::filesystem::perms(executable ? 0700 : 0600));
    try {
      run_group({.command = {text.empty() ? "no-such-program" : folder / "program"},
                 .log_dir = folder.path()});
    } catch (const InputError& error) {
      return error.what();
    }
    return "it ran";
  };
  CHECK(contains(refusal("", true), "not found on the PATH"));
  CHECK(contains(refusal("#!/bin/sh\n", false), "chmod +x"));
  CHECK(contains(refusal("print(1)\n", true), "no #! line"));
  CHECK(contains(refusal("#!/no/python\n", true), "/no/python"));
  CHECK(contains(refusal("#!/bin/sh\r\n", true), "Windows line ends"));
  CHECK(!std::filesystem::exists(folder / "rank0.log"));
  CHECK(refusal("\177ELF but no more", true) == "it ran");
}

TEST_CASE("the store, steps and figures reach their readers") {
  const TempDir folder;
  GroupSpec spec = python_ranks(folder, 2, R"(
send("get", key="job")
assert receive()["value"] == {"answer": 42}
send("put", key=f"from {rank}", value="x" * 3_000_000 + str(rank))
send("get", key=f"from {1 - rank}")
assert receive()["value"].endswith(str(1 - rank))
for step in range(3):
    send("progress", phase="train", step=step)
    send("step", step=step, ms=2.5, loss=9 - step)
send("report", figures={"engine": "old", "machine": {"a": 1}})
send("report", figures={"engine": "new", "machine": {"b": 2}})
)");
  spec.job = {{"answer", 42}};
  int last_step = -1;
  spec.on_progress = [&](const std::string&, int step) { last_step = step; };
  const GroupOutcome outcome = run_group(spec);
  REQUIRE_MESSAGE(outcome.status == Status::ok, outcome.error);
  CHECK(last_step == 2);
  const RankReport& rank = outcome.ranks.at(1);
  CHECK(!rank.host.empty());
  REQUIRE(rank.steps.size() == 3);
  CHECK(rank.steps[2].loss == 7);
  CHECK(rank.figures == Json{{"engine", "new"}, {"machine", {{"a", 1}, {"b", 2}}}});
}

TEST_CASE("a rank's own outcome comes first, also after a victim's and with a slow exit") {
  const TempDir folder;
  const GroupOutcome outcome = run_group(python_ranks(folder, 3, R"(
send("progress", phase="allocate", step=3)
barrier()
if rank == 0:
    send("error", status="NCCL-crash", message="lost a peer", victim=True)
    sys.exit(1)
if rank == 2:
    time.sleep(0.5)
    print("Segmentation fault, illegal memory access")
    send("error", status="OOM", message="needs 9 GB", hint="shard it")
time.sleep(300)
)"));
  CHECK(outcome.status == Status::oom);
  CHECK(outcome.error == "rank 2: needs 9 GB");
  const Failure failure = outcome.failure.value_or(Failure{});
  CHECK(failure.rank == 2);
  CHECK(failure.host == outcome.ranks.at(2).host);
  CHECK(failure.phase == "allocate");
  CHECK(failure.step == 3);
  CHECK(failure.hint == "shard it");
}

TEST_CASE("a reported loss that is not finite is diverged") {
  const TempDir folder;
  for (const std::string loss : {"'nan'", "float('nan')", "float('-inf')"}) {
    const GroupOutcome outcome =
        run_group(python_ranks(folder, 2, "send('step', step=5, loss=" + loss + ")"));
    CHECK(outcome.status == Status::diverged);
    CHECK(outcome.failure.value_or(Failure{}).step == 5);
  }
}

TEST_CASE("ranks that swallow an OOM and exit with 0 get a note") {
  const TempDir folder;
  const GroupOutcome outcome = run_group(shell_ranks(folder, 2, "echo CUDA out of memory >&2"));
  CHECK(outcome.status == Status::ok);
  CHECK(contains(outcome.ranks.at(0).figures.dump(), "ranks 0-1 ran out of memory"));
}

TEST_CASE("a stall names the rank that stopped and where the others wait") {
  std::string stuck;
  std::string said;
  SUBCASE("busy elsewhere") {
    stuck = "beat('backward layer 3', False)";
    said = "rank 1 stopped in backward layer 3 at step 4";
  }
  SUBCASE("silent") {
    stuck = "time.sleep(300)";
    said = "rank 1 stopped sending heartbeats";
  }
  SUBCASE("frozen") {
    stuck = "os.kill(os.getpid(), signal.SIGSTOP)";
    said = "rank 1 was stopped by a signal";
  }
  const GroupOutcome outcome = stall_with(stuck);
  INFO(outcome.error);
  CHECK(outcome.status == Status::timeout);
  CHECK(outcome.failure.value_or(Failure{}).rank == 1);
  CHECK(contains(outcome.error, said));
  CHECK(contains(outcome.error, "ranks 0, 2 waiting in all-reduce at step 4"));
}

TEST_CASE("a slow but moving run is no stall, and its timeout blames nobody") {
  const TempDir folder;
  GroupSpec ticking = python_ranks(folder, 2, R"(
for tick in range(35):
    send("progress", phase="train", step=0, ticks=tick * rank, waiting=rank == 0)
    time.sleep(0.1)
)");
  ticking.stall_timeout_s = 2.5;
  GroupSpec printing = shell_ranks(folder, 1, "for i in $(seq 7); do echo $i; sleep 0.5; done");
  printing.stall_timeout_s = 2.5;
  GroupSpec late = ticking;
  late.timeout_s = 3;
  const std::vector<GroupOutcome> outcomes = run_groups({ticking, printing, late});
  CHECK(outcomes[0].status == Status::ok);
  CHECK(outcomes[1].status == Status::ok);
  CHECK(outcomes[2].status == Status::timeout);
  CHECK(contains(outcomes[2].error, "still moving"));
  CHECK(!outcomes[2].failure.value_or(Failure{}).rank);
}

}  // namespace parorch::test
