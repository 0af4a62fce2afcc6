#include "tests/group/run_group.hpp"

#include <doctest/doctest.h>

#include "common/base/words.hpp"

#include <fstream>
#include <iterator>

#include "orchestrator/process/events.hpp"

namespace parorch::test {
namespace {

constexpr double kTimeoutS = 60;

constexpr const char* kPythonPrelude = R"(
import json, os, signal, socket, sys, time
os.chdir(sys.argv[1])
rank = int(os.environ["RANK"])
link = socket.socket(socket.AF_UNIX)
link.connect(os.environ["PARORCH_SOCKET"])
replies = link.makefile()
def send(type, **fields): link.sendall(json.dumps({"type": type, **fields}).encode() + b"\n")
def receive(): return json.loads(replies.readline())
def barrier():
    send("put", key=f"here {rank}", value=True)
    for other in range(int(os.environ["WORLD_SIZE"])):
        send("get", key=f"here {other}")
        receive()
send("hello", rank=rank)
)";

}  // namespace

GroupSpec shell_ranks(const TempDir& folder, int ranks, const std::string& script) {
  return {.command = {"sh", "-c", "ulimit -c 0; cd \"$0\" || exit\n" + script, folder.path()},
          .ranks = ranks,
          .timeout_s = kTimeoutS,
          .log_dir = folder.path()};
}

GroupSpec python_ranks(const TempDir& folder, int ranks, const std::string& script) {
  GroupSpec spec = shell_ranks(folder, ranks, "");
  spec.command = {"python3", "-IS", "-c", kPythonPrelude + script, folder.path()};
  return spec;
}

GroupOutcome run_group(GroupSpec spec, const std::function<void(RunningGroup&)>& meanwhile) {
  const auto loop = make_event_loop();
  GroupOutcome outcome;
  std::unique_ptr<Watch> ticker;
  const auto group = start_group(*loop, std::move(spec), [&](GroupOutcome ended) {
    outcome = std::move(ended);
    ticker.reset();
  });
  if (meanwhile) ticker = every(*loop, 0.05, [&] { meanwhile(*group); });
  run_until_idle(*loop);
  return outcome;
}

std::vector<GroupOutcome> run_groups(std::vector<GroupSpec> specs) {
  const auto loop = make_event_loop();
  std::vector<GroupOutcome> outcomes(specs.size());
  for (std::size_t i = 0; i < specs.size(); ++i) {
    start_group(*loop, std::move(specs[i]),
                [&outcomes, i](GroupOutcome ended) { outcomes[i] = std::move(ended); });
  }
  run_until_idle(*loop);
  return outcomes;
}

std::vector<pid_t> read_pids(const std::string& path) {
  std::ifstream file(path);
  return {std::istream_iterator<pid_t>(file), {}};
}

bool is_alive(pid_t pid) {
  const std::string stat = read_text("/proc/" + std::to_string(pid) + "/stat");
  return !stat.empty() && !contains(stat, ") Z ");
}

bool contains(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

void check_hint(const std::string& hint, const Json& expected) {
  const Words wanted = expected.value("hint_should_mention", Words());
  const auto has = [&](const std::string& words) { return contains(lower_case(hint), words); };
  CHECK_MESSAGE((wanted.empty() || std::ranges::any_of(wanted, has)), hint);
}

}  // namespace parorch::test
