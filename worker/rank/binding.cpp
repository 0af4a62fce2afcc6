#include "worker/rank/binding.hpp"

#include <algorithm>
#include <set>

#include "common/base/cpus.hpp"

namespace parorch {
namespace {

std::vector<int> own_cpus() {
  std::set<int> cpus;
  for (const char* variable : {kLaunchCpusVariable, kOptimizerCpusVariable}) {
    for (const int cpu : cpus_named_by(variable)) cpus.insert(cpu);
  }
  return {cpus.begin(), cpus.end()};
}

}  // namespace

int bound_threads(int asked) {
  const auto own = static_cast<int>(own_cpus().size());
  return own == 0 ? asked : std::min(asked, own);
}

LaunchingThread::LaunchingThread() { pin_thread(cpus_named_by(kLaunchCpusVariable)); }

LaunchingThread::~LaunchingThread() { pin_thread(own_cpus()); }

}  // namespace parorch
