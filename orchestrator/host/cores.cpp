#include "orchestrator/host/cores.hpp"

#include <fmt/format.h>
#include <sched.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "common/base/cgroups.hpp"
#include "orchestrator/host/environment.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

/// A group without a limit has "max" in version 2 and -1 in version 1.
std::optional<double> quota_of(const fs::path& group) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return quota / period;
}

int first_sibling(int core) {
  int first = core;
  std::ifstream(fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", core)) >>
      first;
  return first;
}

}  // namespace

std::optional<double> cpu_quota(const fs::path& root) {
  std::optional<double> tightest;
  for (const fs::path& group : cgroup_folders("cpu", root)) {
    if (const auto quota = quota_of(group)) tightest = std::min(*quota, tightest.value_or(*quota));
  }
  return tightest;
}

std::vector<int> usable_cores() {
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof mask, &mask) != 0) return {sched_getcpu()};
  std::vector<std::pair<int, int>> order;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &mask)) order.emplace_back(first_sibling(core), core);
  }
  std::ranges::sort(order);

  auto count = static_cast<double>(order.size());
  count = std::min(count, cpu_quota().value_or(count));
  // A site without task binding leaves the whole node in the mask.
  const double granted = std::strtod(variable("SLURM_CPUS_ON_NODE").value_or("").c_str(), nullptr);
  if (granted > 0) count = std::min(count, granted);

  std::vector<int> cores(std::max<std::size_t>(1, static_cast<std::size_t>(count)));
  for (std::size_t i = 0; i < cores.size(); ++i) cores[i] = order[i].second;
  return cores;
}

std::int64_t host_memory_bytes() { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }

std::string cpu_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  utsname system{};
  uname(&system);
  return system.machine;
}

}  // namespace parorch
