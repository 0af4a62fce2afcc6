#include <doctest/doctest.h>

#include <nlohmann/json.hpp>

#include "common/base/text.hpp"
#include "common/config/resolve.hpp"
#include "common/program/memory_plan.hpp"
#include "common/train/step.hpp"
#include "tests/training/cases/cases.hpp"

namespace parorch::test {
namespace {

Json run_two_steps(const std::string& flags) {
  const TempDir out;
  return parorch_cli(Words{"run", "--json", "--backend", "cpu", "--out", out.path()} +
                     words_of("--warmup 0 --steps 2 " + flags))
      .json();
}

TEST_CASE("every fault is classified and blamed on its rank") {
  run_cases(fault_cases(3), "cpu", 4);
}

TEST_CASE("faults are real on a single rank too") {
  CHECK(run_two_steps("--model tiny --fault comm@0:0")["status"] == "NCCL-crash");
  CHECK(run_two_steps("--model tiny --fault nan@0:1")["loss"][1].is_null());
}

TEST_CASE("each rank allocates what its memory plan says") {
  const Json record = run_two_steps("--model tiny --tp 2 --pp 2");
  const Resolved same = resolve_config(record["config"]);
  std::int64_t fullest = 0;
  for (int rank = 0; rank < 4; ++rank) {
    const MemoryPlan plan = plan_memory(build_step(same.config, same.model, rank));
    CHECK(record["arena_bytes"][rank] == plan.arena_bytes);
    fullest = std::max(fullest, plan.arena_bytes);
  }
  double profile_gb = 0;
  for (const Json& part : record["mem_profile"]) profile_gb += part.get<double>();
  CHECK(profile_gb * 1e9 == doctest::Approx(fullest));
  CHECK(record["peak_gpu_mem_gb"].get<double>() == doctest::Approx(profile_gb));
  CHECK(record["device_gb"] > record["peak_gpu_mem_gb"]);
}

TEST_CASE("memory_limit holds to the byte, and the hint names flags that fit") {
  const std::string layout = "--model tiny --ranks 2 --memory-limit ";
  const std::int64_t bytes = run_two_steps(layout + "1GB")["arena_bytes"][0];
  CHECK(run_two_steps(layout + std::to_string(bytes))["status"] == "ok");

  const std::string tight = layout + std::to_string(bytes - 1);
  const Json record = run_two_steps(tight);
  INFO(record.dump());
  CHECK(record["status"] == "OOM");
  CHECK(record["failure"]["rank"] == 0);
  CHECK(record["arena_bytes"][1] == bytes);
  CHECK(says(record["error"], "rank 0 needs " + format_bytes(bytes)));
  CHECK(says(record["error"], "optimizer"));
  CHECK(says(record["failure"]["hint"], "fits as: --strategy zero3"));
  CHECK(run_two_steps(tight + " --strategy zero3")["status"] == "ok");
}

TEST_CASE("a config too big for the host ends as OOM before it allocates") {
  // Over 50 TB of activations on each rank.
  const Json record = run_two_steps("--model 10B --ranks 2 --batch 4096 --seq 2048");
  INFO(record.dump());
  CHECK(record["status"] == "OOM");
  CHECK(record["failure"]["phase"] == "plan");
  CHECK(says(record["error"], "the 2 ranks that share its memory"));
  CHECK(says(record["error"], " free of "));
  CHECK(record["wall_s"] < 30);
}

TEST_CASE("a loss that overflows is diverged") {
  const Json record = run_two_steps("--model tiny --ranks 2 --lr 1e30");
  CHECK(record["status"] == "diverged");
  CHECK(record["failure"]["rank"].is_null());
  CHECK(record["loss"][0].is_number());
}

TEST_CASE("GLOO_SOCKET_IFNAME picks the interface") {
  const std::string flags = "--model tiny --ranks 2 --env GLOO_SOCKET_IFNAME=";
  CHECK(run_two_steps(flags + "lo")["status"] == "ok");
  const Json record = run_two_steps(flags + "absent0");
  CHECK(record["status"] == "NCCL-crash");
  CHECK(says(record["error"], "absent0"));
}

}  // namespace
}  // namespace parorch::test
