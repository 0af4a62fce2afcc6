// The link's frames, the logs and the kernel's count, each by itself.
#include <doctest/doctest.h>

#include <random>

#include "orchestrator/group/rank_log.hpp"
#include "orchestrator/keeper/oom_kills.hpp"
#include "orchestrator/process/frames.hpp"
#include "orchestrator/process/step_lines.hpp"
#include "tests/group/run_group.hpp"

namespace parorch::test {

TEST_CASE("the keepers of a step share srun's lines without mixing their bytes") {
  const std::string first = std::string(3000, 'a') + std::string("\n\n\0@parorch-node n2 .x\n", 23);
  const std::string lines = "a prolog\nno newline" + to_step_lines("n1", first) +
                            to_step_lines("n2", "b\nc") + to_step_lines("n1", "end");
  for (std::size_t at = 0; at < lines.size(); at = lines.find('\n', at) + 1)
    CHECK(lines.find('\n', at) - at < 1024);
  for (const std::size_t cut : {1, 7, 5000}) {
    StepLineReader reader;
    std::map<std::string, std::string> seen;
    for (std::size_t at = 0; at < lines.size(); at += cut) {
      reader.feed(lines.substr(at, cut), [&](std::string_view node, std::string_view bytes) {
        seen[std::string(node)] += bytes;
      });
    }
    CHECK(seen == std::map<std::string, std::string>{{"n1", first + "end"}, {"n2", "b\nc"}});
  }
}

TEST_CASE("frames survive any cuts, and a prolog's lines between them") {
  const std::string payload("any\n\0bytes\n@parorch 1 0 5\n", 26);
  const std::string bytes = "Welcome to the cluster\nno newline" +
                            encode_frame({FrameKind::out, 12, payload}) + "@parorch nonsense\n" +
                            encode_frame({FrameKind::alive});
  for (std::size_t cut = 1; cut <= bytes.size(); ++cut) {
    FrameReader reader;
    std::string seen;
    for (std::size_t at = 0; at < bytes.size(); at += cut) {
      reader.feed(bytes.substr(at, cut), [&](const Frame& frame) {
        seen += static_cast<char>(frame.kind) + std::to_string(frame.channel);
        seen += frame.payload;
      });
    }
    CHECK(seen == "112" + payload + "A0");
  }
}

TEST_CASE("a log is its whole text, or else exactly its head and tail") {
  const TempDir folder;
  std::mt19937 random(1);
  RankLog log(folder / "log");
  std::string all;
  while (all.size() < 5 * RankLog::kHeadBytes) {
    const std::string piece = std::to_string(all.size()) + std::string(random() % 600'000, '.');
    all += piece;
    log.append(piece);
    if (random() % 3 == 0) continue;
    log.flush();
    std::string expected = all;
    if (const std::size_t kept = RankLog::kHeadBytes + RankLog::kTailBytes; all.size() > kept) {
      expected.replace(
          RankLog::kHeadBytes, all.size() - kept,
          "\n[parorch left out " + std::to_string(all.size() - kept) + " bytes here]\n");
    }
    const bool same = read_text(folder / "log") == expected;
    CHECK(same);
  }
}

TEST_CASE("OOM kills are counted under cgroup v1, v2 and neither") {
  const TempDir root;
  root.put("proc/self/mountinfo",
           "30 20 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"
           "40 30 0:36 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n");
  root.put("proc/vmstat", "nr_free_pages 5\noom_kill 70\n");
  std::string counter = "proc/vmstat";
  SUBCASE("neither") {}
  SUBCASE("v1") {
    root.put("proc/self/cgroup", "5:cpu,cpuacct:/\n4:memory:/slurm/job_7\n0::/\n");
    counter = "sys/fs/cgroup/memory/slurm/job_7/memory.oom_control";
  }
  SUBCASE("v2, with the controller further up") {
    root.put("proc/self/cgroup", "0::/job_7/step_0/task_0\n");
    counter = "sys/fs/cgroup/job_7/memory.events";
  }
  SUBCASE("a container that sees its group as the top") {
    root.put("proc/self/cgroup", "4:memory:/docker/abc\n");
    root.put("proc/self/mountinfo",
             "40 30 0:36 /docker/abc /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n");
    counter = "sys/fs/cgroup/memory/memory.oom_control";
  }
  root.put(counter, "oom_kill_disable 0\noom 9\noom_kill 3\n");
  const OomKills kills(root.path());
  CHECK(kills.since_start() == 0);
  root.put(counter, "oom_kill_disable 0\noom 9\noom_kill 5\n");
  CHECK(kills.since_start() == 2);
}

}  // namespace parorch::test
