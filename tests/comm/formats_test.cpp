// Other benchmarks' files: what nccl-tests prints, and the configs of DLcomm 0.1.0.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include "common/base/words.hpp"
#include "orchestrator/comm/dlcomm.hpp"
#include "orchestrator/comm/nccl_tests.hpp"
#include "tests/support/sweeps.hpp"

namespace parorch::test {
namespace {

std::string printed_test(const std::string& program, const std::string& rows) {
  return (program.empty() ? "" : "# Collective test starting: " + program + "\n") +
         R"(# Using devices
#  Rank  0 Group  0 Pid 41 on node1 device  0 [0000:17:00] NVIDIA A40
#  Rank  1 Group  0 Pid 42 on node1 device  1 [0000:27:00] NVIDIA A40
#  Rank  2 Group  0 Pid 43 on node2 device  0 [0000:17:00] NVIDIA A40
#  Rank  3 Group  0 Pid 44 on node2 device  1 [0000:27:00] NVIDIA A40
#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong
)" + rows +
         "# Avg bus bandwidth : 7.5\n";
}

constexpr const char* kAllReduceRow =
    "1048576 262144 float sum -1 209.7 5.00 7.50 0 104.9 10.00 15.00 0\n";

Records read_printed(const std::string& text, std::string& warnings) {
  return comm::nccl_tests_records(text, "run.log",
                                  [&](const std::string& one) { warnings += one; });
}

TEST_CASE("nccl-tests' rows become records, in comm's terms") {
  std::string warnings;
  const Json records = read_printed(
      printed_test("all_reduce_perf", kAllReduceRow) +
          printed_test(
              "all_gather_perf",
              "0 0 half none -1 1.0 0.00 0.00 0 1.0 0.00 0.00 0\n"
              "4096 512 half none -1 8.2 0.50 0.37 0 8.0 0.51 0.38 3\n8192 1024 half none\n"),
      warnings);
  CHECK(test::column(records, "/collective") == Json::array({"allreduce", "allgather"}));
  CHECK(test::column(records, "/bytes") == Json{1048576, 1024});
  CHECK(test::column(records, "/busbw_gb_per_s") == Json{7.5, 0.37});
  CHECK(test::column(records, "/status") == Json::array({"ok", "NCCL-crash"}));
  CHECK(records[0]["latency_us"]["median"] == 209.7);
  CHECK(records[0]["nodes"] == 2);
  CHECK(says(warnings, "1 of its rows cannot be read"));
}

TEST_CASE("nccl-tests' output reads the same under a launcher, amid NCCL's log, and unnamed") {
  std::string warnings;
  const std::string clean = printed_test("all_reduce_perf", kAllReduceRow);
  const Records wanted = read_printed(clean, warnings);
  const std::string broken = printed_test(
      "all_reduce_perf",
      "1048576 262144 float sum -1node1:41:50 [0] NCCL INFO Channel 00 : 0 -> 1 via P2P\n"
      "node1:41:50 [0] NCCL INFO Connected all rings\n 209.7 5.00 7.50 0 104.9 10.00 15.00 0\n");
  for (const std::string& text :
       {broken, " 0: " + joined(split(clean, '\n'), "\r\n 0: "), joined(split(clean, ' '), "\t")})
    CHECK(read_printed(text, warnings) == wanted);
  CHECK(warnings.empty());
  CHECK(read_printed(printed_test("", kAllReduceRow), warnings) == wanted);
  CHECK(says(warnings, "is taken for allreduce"));
}

TEST_CASE("report and compare take nccl-tests' output, beside comm's records") {
  const TempDir folder;
  folder.put("a.txt", printed_test("all_reduce_perf", kAllReduceRow));
  folder.put("b/b.out", printed_test("all_reduce_perf",
                                     "1048576 262144 float sum -1 419.4 2.50 3.75 0 1 1 1 0\n"));
  const Json rows =
      parorch_cli({"report", "--json", folder / "a.txt", folder / "b"}).json()["collectives"];
  CHECK(rows.size() == 2);
  CHECK(parorch_cli({"report", folder / "b", "--markdown", folder / "b/b.out"}).exit_code == 2);
  CHECK(parorch_cli({"compare", "--json", folder / "a.txt", folder / "b"}).json()["change"] ==
        doctest::Approx(1));
  parorch_cli(words_of("comm --backend cpu --ranks 2 --collective allreduce --sizes 1MB --out " +
                       folder / "ours"));
  CHECK(parorch_cli({"compare", "--json", folder / "a.txt", folder / "ours"})
            .json()["a"]["total_ms"] == doctest::Approx(0.2097));
}

TEST_CASE("DLcomm 0.1.0 has a collective for each kind of group, sized by buffer_size") {
  const TempDir folder;
  const auto tasks = [&](const char* mode) {
    folder.put("c.yaml", fmt::format(R"(comm_group:
  mode: {}
  within_node:
    num_gpus_per_node: 2
    collective: {{name: broadcast, payload: {{dtype: float32, count: 7, buffer_size: 2KB}}}}
  across_node:
    num_compute_nodes: 2
    verify_correctness: on
    collective: {{name: allgather, payload: {{dtype: float32, buffer_size: 8KB}}}}
)",
                                     mode));
    return comm::read_dlcomm_file(folder / "c.yaml");
  };
  const std::vector<comm::Task> across = tasks("across_node");
  REQUIRE(across.size() == 1);
  CHECK(across[0].benchmark.cases.at(0).collective == comm::Collective::allgather);
  CHECK(across[0].benchmark.verify);
  const std::vector<comm::Task> both = tasks("combined");
  REQUIRE(both.size() == 2);
  CHECK(both[0].group == "within_node");
  CHECK(both[0].benchmark.cases.at(0).count == 512);
  CHECK(says(joined(both[0].notes), "buffer_size is taken"));
  CHECK(both[1].benchmark.cases.at(0).count == 2048);
  CHECK_THROWS_WITH(tasks("flatview"), doctest::Contains("needs flatview"));
}

}  // namespace
}  // namespace parorch::test
