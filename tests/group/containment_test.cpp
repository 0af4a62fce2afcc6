// Nothing of a group outlives it, and nothing that it does costs without bound.
#include <doctest/doctest.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <thread>

#include "orchestrator/group/rank_log.hpp"
#include "tests/group/run_group.hpp"

namespace parorch::test {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t kPidsPerRank = 5;

/// Leaves behind every kind of process that is hard to end, and lists them and itself in `pids`.
constexpr const char* kBrood = R"(
trap '' TERM
sleep 300 & echo $! >>pids
setsid sleep 300 & echo $! >>pids
(setsid sh -c 'echo $$ >>pids; exec sleep 300' &)
sleep 300 & kill -STOP $!; echo $! >>pids
echo $PPID >keeper; echo "$PARORCH_SOCKET" >socket; echo $$ >>pids
until [ $(wc -l <pids) -ge $((5 * WORLD_SIZE)) ]; do sleep 0.05; done
)";

bool brood_is_up(const TempDir& folder, std::size_t ranks) {
  return read_pids(folder / "pids").size() == kPidsPerRank * ranks;
}

bool brood_is_gone(const TempDir& folder) {
  std::string socket = read_text(folder / "socket");
  socket.resize(socket.rfind('/'));
  return std::ranges::none_of(read_pids(folder / "pids"), is_alive) &&
         !std::filesystem::exists(socket);
}

bool eventually(const std::function<bool()>& condition) {
  for (int tries = 0; tries < 600 && !condition(); ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  return condition();
}

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

long peak_memory_mb() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss / 1000;
}

}  // namespace

TEST_CASE("no descendant outlives a group, whatever its outcome") {
  const TempDir folder;
  GroupSpec spec = shell_ranks(folder, 2, kBrood);
  Status expected = Status::ok;
  SUBCASE("ok") {}
  SUBCASE("crash") {
    spec =
        shell_ranks(folder, 2, std::string(kBrood) + "[ $RANK = 0 ] || kill -SEGV $$; sleep 300");
    expected = Status::crash;
  }
  SUBCASE("stall") {
    spec = shell_ranks(folder, 2, std::string(kBrood) + "exec sleep 300");
    spec.stall_timeout_s = 2;
    expected = Status::timeout;
  }
  const GroupOutcome outcome = run_group(spec);
  CHECK(outcome.status == expected);
  CHECK(outcome.survivors.empty());
  REQUIRE(brood_is_up(folder, 2));
  CHECK(brood_is_gone(folder));
}

TEST_CASE("a process that keeps forking is ended too") {
  const TempDir folder;
  const GroupOutcome outcome =
      run_group(shell_ranks(folder, 1,
                            "(trap '' TERM; while :; do setsid sleep 300 & echo $! >>pids; sleep "
                            "0.01; done) & sleep 0.3"));
  CHECK(outcome.survivors.empty());
  CHECK(std::ranges::none_of(read_pids(folder / "pids"), is_alive));
}

TEST_CASE("an interrupt ends a group within 3 s, with no verdict") {
  const TempDir folder;
  std::optional<Clock::time_point> asked;
  const GroupOutcome outcome = run_group(
      shell_ranks(folder, 2, std::string(kBrood) + "exec sleep 300"), [&](RunningGroup& group) {
        if (asked || !brood_is_up(folder, 2)) return;
        asked = Clock::now();
        group.interrupt();
      });
  CHECK(seconds_since(asked.value_or(Clock::time_point())) < 3);
  CHECK(outcome.interrupted);
  CHECK(!outcome.failure);
  CHECK(brood_is_gone(folder));
}

TEST_CASE("ranks that a scheduler signals just before the orchestrator have not crashed") {
  const TempDir folder;
  int ticks_since = 0;
  const GroupOutcome outcome =
      run_group(shell_ranks(folder, 1, "echo $$ >pids; kill -TERM $$"), [&](RunningGroup& group) {
        if (!read_pids(folder / "pids").empty() && ++ticks_since == 6) group.interrupt();
      });
  CHECK(outcome.interrupted);
}

TEST_CASE("a dead rank ends its group within 3 s, even if it only shows a victim") {
  const TempDir folder;
  std::optional<Clock::time_point> died;
  const GroupOutcome outcome =
      run_group(shell_ranks(folder, 3,
                            "trap '' TERM; [ $RANK = 1 ] || exec sleep 300; echo $$ >pids; exit 1"),
                [&](RunningGroup&) {
                  if (!died && !read_pids(folder / "pids").empty()) died = Clock::now();
                });
  CHECK(outcome.failure.value_or(Failure{}).rank == 1);
  CHECK(seconds_since(died.value_or(Clock::time_point())) < 3);
}

TEST_CASE("the ranks die with an orchestrator that gets SIGKILL") {
  const TempDir folder;
  const pid_t orchestrator = fork();
  if (orchestrator == 0) {
    run_group(shell_ranks(folder, 2, std::string(kBrood) + "exec sleep 300"));
    _exit(0);
  }
  CHECK(eventually([&] { return brood_is_up(folder, 2); }));
  kill(orchestrator, SIGKILL);
  waitpid(orchestrator, nullptr, 0);
  CHECK(eventually([&] { return brood_is_gone(folder); }));
}

TEST_CASE("a keeper that is killed or stopped is named, and leaves nothing") {
  for (const int signal : {SIGKILL, SIGSTOP}) {
    const TempDir folder;
    GroupSpec spec = shell_ranks(folder, 1, std::string(kBrood) + "exec sleep 300");
    spec.node_timeout_s = 2;
    bool sent = false;
    const GroupOutcome outcome = run_group(spec, [&](RunningGroup&) {
      if (sent || !brood_is_up(folder, 1)) return;
      sent = kill(read_pids(folder / "keeper").at(0), signal) == 0;
    });
    CHECK(outcome.status == Status::crash);
    CHECK(contains(outcome.error, "lost node"));
    CHECK(eventually([&] { return brood_is_gone(folder); }));
  }
}

TEST_CASE("a process that cannot be killed is reported") {
  // A tracer can hold a process at its exit, as a hung driver does.
  const TempDir folder;
  GroupSpec spec = shell_ranks(folder, 2,
                               "[ $RANK = 0 ] && echo $$ >pids && exec sleep 300\n"
                               "until [ -e held ]; do sleep 0.05; done; kill -SEGV $$");
  spec.kill_timeout_s = 1;
  pid_t held = 0;
  bool traced = false;
  const GroupOutcome outcome = run_group(spec, [&](RunningGroup&) {
    if (held != 0 || read_pids(folder / "pids").empty()) return;
    held = read_pids(folder / "pids").front();
    traced = ptrace(PTRACE_SEIZE, held, 0, PTRACE_O_TRACEEXIT) == 0;
    write_text(folder / "held", "");
  });
  if (!traced) return skip("ptrace is not allowed here");
  CHECK(outcome.survivors == std::vector<int>{held});
  CHECK(outcome.failure.value_or(Failure{}).rank == 1);
  for (int status = 0; waitpid(held, &status, __WALL) == held && WIFSTOPPED(status);) {
    ptrace(PTRACE_DETACH, held, 0, 0);
  }
}

#ifdef __SANITIZE_ADDRESS__
constexpr long kQuarantineMb = 256;
#else
constexpr long kQuarantineMb = 0;
#endif

TEST_CASE("floods cost bounded memory and disk, and the log keeps its head and tail") {
  const TempDir folder;
  const long before_mb = peak_memory_mb();
  const GroupOutcome outcome = run_group(python_ranks(folder, 2, R"(
print("the first line", flush=True)
block = b"\xff\xfe no end" * 100_000 if rank else b"a line of some length, over and over\n" * 25_000
for _ in range(60):
    os.write(1, block)
    link.sendall(block)
link.sendall(b"\n" + b"[" * 100_000 + b'"type"\n')
barrier()
send("report", figures={"heard": True})
print("CUDA out of memory" if rank else "the last line")
sys.exit(rank)
)"));
  CHECK(outcome.status == Status::oom);
  CHECK(outcome.error.size() < 1000);
  CHECK(outcome.ranks.at(1).figures.contains("heard"));
  // ASan keeps freed memory from being used again.
  CHECK(peak_memory_mb() - before_mb < 50 + kQuarantineMb);
  const std::string log = read_text(folder / "rank0.log");
  CHECK(log.size() < RankLog::kHeadBytes + RankLog::kTailBytes + 100);
  CHECK(log.starts_with("the first line\n"));
  CHECK(contains(log, "[parorch left out "));
  CHECK(log.ends_with("the last line\n"));
}

}  // namespace parorch::test
