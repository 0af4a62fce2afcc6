// Accepting the nodes of the real Slurm.
#include <doctest/doctest.h>

#include "tests/slurm/cluster.hpp"
#include "tests/support/sweeps.hpp"

namespace parorch::test {
namespace {

TEST_CASE("a slowed node stands out, and so does one whose job leaves nothing") {
  const SlurmCluster* cluster = SlurmCluster::get();
  if (cluster == nullptr) return;
  const TempDir dir;
  const auto parorch = [&](const Words& words) {
    return cluster->run(Words{built("parorch")} + words + Words{"--json"});
  };
  const auto submit = [&](const std::string& words, const std::string& setup) {
    return parorch(words_of("submit --backend cpu --ranks 1 --throttle 1 " + words) +
                   Words{"--out", dir.path(), "--setup", setup});
  };
  // On n2, the job shares one core with seven busy loops, which end with it.
  const std::string slow_n2 =
      "if [ $SLURMD_NODENAME = n2 ]; then"
      " taskset -cp $(taskset -cp $$ | grep -o '[0-9]*$') $$;"
      " for i in 1 2 3 4 5 6 7; do (while kill -0 $$; do :; done) 2>/dev/null & done; fi";
  const Finished sent = submit(
      "--each-node n[1-2] --model tiny --batch 16 --threads 1 --warmup 1 --steps 8", slow_n2);
  REQUIRE_MESSAGE(sent.exit_code == 0, sent.err);
  REQUIRE(cluster->wait_until_idle());
  const Finished slowed = parorch({"report", dir.path()});
  CHECK(slowed.exit_code == 1);
  CHECK(column(slowed.json()["findings"], "/node") == Json{"n2"});
  CHECK(column(slowed.json()["findings"], "/kind") == Json{"slow"});
  CHECK(says(read_text(dir / "report.html"), "Of 2 nodes, 1 stands out"));
  CHECK(parorch({"report", dir.path(), "--threshold", "99%"}).exit_code == 0);

  REQUIRE(submit("--each-node all -p test verify --strategy zero3", "test $SLURMD_NODENAME = n2")
              .exit_code == 0);
  REQUIRE(cluster->wait_until_idle());
  const Json found = parorch({"report", dir.path(), "--threshold", "99%"}).json()["findings"];
  CHECK(column(found, "/node") == Json{"n1"});
  CHECK(column(found, "/kind") == Json{"missing"});
  CHECK(column(parorch({"status", dir.path()}).json()["configs"], "/state") ==
        Json{"done", "done", "lost", "done"});
  CHECK(says(submit("--each-node n1,n3 probe", "true").err, "no node n3"));
}

}  // namespace
}  // namespace parorch::test
