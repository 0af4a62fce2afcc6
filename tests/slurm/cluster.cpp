#include "tests/slurm/cluster.hpp"

#include <unistd.h>

#include <chrono>
#include <thread>

namespace parorch::test {
namespace {

constexpr int kUnavailable = 77;

Words script(const TempDir& folder, const Words& arguments) {
  return Words{"tests/slurm/cluster.sh", folder.path()} + arguments;
}

}  // namespace

SlurmCluster::SlurmCluster()
    : start_(Child(script(folder_, {"up", std::to_string(getpid())})).wait()) {}

SlurmCluster::~SlurmCluster() { Child(script(folder_, {"down"})).wait(); }

const SlurmCluster* SlurmCluster::get() {
  static const SlurmCluster cluster;
  if (cluster.start_.exit_code == 0) return &cluster;
  if (cluster.start_.exit_code != kUnavailable) {
    throw std::runtime_error("the test cluster did not start: " + cluster.start_.err);
  }
  skip("no test cluster: " + cluster.start_.err);
  return nullptr;
}

Words SlurmCluster::inside(const Words& command) const {
  return script(folder_, Words{"run"} + command);
}

Finished SlurmCluster::run(const Words& command, const Environment& env) const {
  return Child(inside(command), env).wait();
}

bool SlurmCluster::wait_until_idle(int seconds) const {
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(seconds);
  while (!run({"squeue", "--noheader"}).out.empty()) {
    if (std::chrono::steady_clock::now() > end) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(300));
  }
  return true;
}

}  // namespace parorch::test
