#include "worker/host/host_memory.hpp"

#include <doctest/doctest.h>

#include "tests/support/harness.hpp"

namespace parorch::test {
namespace {

/// A machine with 1,024,000 bytes, half of them available.
struct Machine : TempDir {
  Machine() { put("proc/meminfo", "MemTotal: 1000 kB\nMemFree: 10 kB\nMemAvailable: 500 kB\n"); }

  [[nodiscard]] HostMemory memory() const { return host_memory(path()); }
};

TEST_CASE_FIXTURE(Machine, "without cgroups, the available memory is free") {
  CHECK(memory().free_bytes == 512'000);
  CHECK(memory().total_bytes == 1'024'000);
  CHECK_FALSE(memory().cgroup);
}

TEST_CASE_FIXTURE(Machine, "a version 2 limit above the process holds, and page cache is free") {
  put("proc/self/cgroup", "0::/job/step\n");
  put("proc/self/mountinfo", "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n");
  put("sys/fs/cgroup/job/step/memory.max", "max\n");
  put("sys/fs/cgroup/job/memory.max", "100000\n");
  put("sys/fs/cgroup/job/memory.current", "90000\n");
  put("sys/fs/cgroup/job/memory.stat", "anon 40000\ninactive_file 30000\nactive_file 20000\n");
  CHECK(memory().free_bytes == 60'000);
  CHECK(memory().total_bytes == 100'000);
  CHECK(memory().cgroup);
}

TEST_CASE_FIXTURE(Machine, "a version 1 limit holds in a container that mounts only its own part") {
  put("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/\n");
  put("proc/self/mountinfo",
      "39 36 0:35 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
      "40 36 0:36 /docker/abc /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n");
  put("sys/fs/cgroup/memory/memory.usage_in_bytes", "50000\n");
  put("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 5000\n");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "200000\n");
  CHECK(memory().free_bytes == 155'000);

  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");  // No limit.
  CHECK(memory().free_bytes == 512'000);
  CHECK_FALSE(memory().cgroup);
}

}  // namespace
}  // namespace parorch::test
