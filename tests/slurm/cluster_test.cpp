#include "tests/slurm/cluster.hpp"

#include <doctest/doctest.h>

namespace parorch::test {

TEST_CASE("the test cluster runs a step on its second node") {
  const SlurmCluster* cluster = SlurmCluster::get();
  if (cluster == nullptr) return;
  CHECK(cluster->run({"srun", "--nodelist=n2", "printenv", "SLURMD_NODENAME"}).out == "n2\n");
  CHECK(cluster->wait_until_idle());
}

}  // namespace parorch::test
