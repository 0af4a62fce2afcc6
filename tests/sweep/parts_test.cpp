// What cannot be brought about from outside on a machine without GPUs.
#include <doctest/doctest.h>

#include "common/analysis/data_sheets.hpp"
#include "common/model/inventory.hpp"
#include "orchestrator/host/cores.hpp"
#include "orchestrator/record/record.hpp"
#include "orchestrator/record/record_json.hpp"
#include "orchestrator/run/resources.hpp"
#include "tests/support/harness.hpp"

namespace parorch::test {
namespace {

GroupOutcome steady_group(double start_s, double step_s, int steps) {
  RankReport rank;
  for (int step = 0; step < steps; ++step) {
    rank.steps.push_back({step, step_s * 1e3});
    rank.step_ends_s.push_back(start_s + (step + 1) * step_s);
  }
  return {.ranks = {rank}};
}

TEST_CASE("copies count as joint only for the time in which they ran together") {
  CHECK(joint_steps_per_s({steady_group(0, 0.5, 20), steady_group(2.2, 0.25, 40)}, 2).value_or(0) ==
        doctest::Approx(6));
  CHECK(joint_steps_per_s({steady_group(0, 0.5, 4), steady_group(2, 0.5, 4)}, 0).value_or(0) ==
        doctest::Approx(2));
}

TEST_CASE("a step lasts as long as on its slowest rank, and MFU follows the formula") {
  const Resolved run =
      resolve_config({{"model", "1.3B"}, {"ranks", 2}, {"warmup", 1}}, {.gpus = 2});
  GroupOutcome group = steady_group(0, 0.04, 3);
  group.ranks.push_back(steady_group(0, 0.05, 3).ranks[0]);
  group.ranks[0].figures = {{"peak_bytes", 1e9}, {"breakdown", "a"}, {"notes", {"slow"}}};
  group.ranks[1].figures = {{"peak_bytes", 2e9}, {"breakdown", "b"}, {"notes", {"slow"}}};
  const auto record_of = [&](bool shared) {
    TrainingRecord record =
        blank_record(run, Json::parse(R"({"devices": [{"name": "NVIDIA H100 80GB HBM3"}]})"),
                     shared ? "shared" : "measured");
    complete_record(record, run, {{{group}}});
    return record_json(record);
  };
  const Json record = record_of(false);
  CHECK(record["throughput_samples_per_sec"] == 160);
  CHECK(record["peak_gpu_mem_gb"] == 2);
  CHECK(record["breakdown"] == Json{"a", "b"});
  CHECK(record["notes"] == Json{"slow"});
  const double per_token = 6 * (24 * 12 * 2048.0 * 2048 + 2048.0 * 50257) + 12.0 * 24 * 2048 * 512;
  CHECK(record["mfu"].get<double>() == doctest::Approx(160 * 512 * per_token / (2 * 989e12)));
  CHECK(record_of(true)["mfu"].is_null());

  CHECK(peak_flops("NVIDIA A100-SXM4-80GB", DType::bf16) == 312e12);
  CHECK(peak_flops("NVIDIA L40S", DType::bf16) == 362e12);
  CHECK_FALSE(peak_flops("NVIDIA RTX A4000", DType::bf16));
  CHECK_FALSE(peak_flops("NVIDIA A100-SXM4-40GB MIG 1g.5gb", DType::bf16));
}

TEST_CASE("a GPU that a surviving process may hold is not used again") {
  Resources resources({{"0"}, {"1"}}, {0, 1}, 1);
  const Config one{.ranks = 1, .backend = BackendKind::cuda};
  resources.give_back(resources.take(one).value_or(Grant()), {4242});
  const Grant next = resources.take(one).value_or(Grant());
  CHECK(next.gpus.at(0).handle == "1");
  CHECK(next.restricted);
  CHECK(says(resources.shortfall({.ranks = 2, .backend = BackendKind::cuda}), "process 4242"));
  CHECK(resources.shortfall({.ranks = 2}).empty());
}

TEST_CASE("the tightest cgroup quota bounds the cores") {
  const TempDir root;
  root.put("proc/self/mountinfo",
           "30 20 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"
           "38 30 0:34 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
           "39 30 0:35 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n");
  root.put("proc/self/cgroup", "3:cpuset:/c\n2:cpu,cpuacct:/c\n0::/a/b\n");
  root.put("sys/fs/cgroup/a/b/cpu.max", "max 100000\n");
  root.put("sys/fs/cgroup/cpu,cpuacct/c/cpu.cfs_quota_us", "-1\n");
  root.put("sys/fs/cgroup/cpu,cpuacct/c/cpu.cfs_period_us", "100000\n");
  CHECK_FALSE(cpu_quota(root.path()));
  root.put("sys/fs/cgroup/a/cpu.max", "350000 100000\n");
  CHECK(cpu_quota(root.path()) == 3.5);
  root.put("sys/fs/cgroup/cpu,cpuacct/c/cpu.cfs_quota_us", "200000\n");
  CHECK(cpu_quota(root.path()) == 2);
}

}  // namespace
}  // namespace parorch::test
