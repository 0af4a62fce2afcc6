// Our own runs, sweeps, collectives and hardware profiles.
#include "tests/compare/support.hpp"

namespace parorch::test {
namespace {

Json run_once(const std::string& arguments) {
  const TempDir out;
  return parorch_cli(words_of(arguments + " --backend cpu --json --out") + Words{out.path()})
      .json();
}

/// A real record with set times: each rank spends its share in matmuls, and waits for the rest.
Json timed_record(const std::vector<double>& matmul_ms, double wire_ms = 2) {
  static const Json real = run_once("run --model tiny --ranks 2 --threads 2 --warmup 0 --steps 1");
  Json record = real;
  const double step_ms = std::ranges::max(matmul_ms) + wire_ms;
  record["step_ms"] = {{"median", step_ms}, {"samples", {0.99 * step_ms, step_ms, 1.01 * step_ms}}};
  record["throughput_samples_per_sec"] = 8e3 / step_ms;
  record["timing"] = "measured";
  for (std::size_t rank = 0; rank < matmul_ms.size(); ++rank) {
    Json& times = record["breakdown"][rank];
    const double wait_ms = step_ms - matmul_ms[rank];
    times["step_ms"] = step_ms;
    times["categories_ms"] = {{"matmul", matmul_ms[rank]}, {"communication", wait_ms}};
    for (Json& entry : times["operations"])
      entry["ms"] = entry["operation"] == "matmul" ? matmul_ms[rank] : 0;
    times["collectives"] = Json::array({times["collectives"][0]});
    times["collectives"][0]["total_ms"] = times["collectives"][0]["exposed_ms"] = wait_ms;
  }
  return record;
}

Json compared_records(const Json& a, const Json& b) { return compared_texts(a.dump(), b.dump()); }

TEST_CASE("a slowed rank is named, with its host, and not the collective that waits for it") {
  Json slow = timed_record({10, 30});
  slow["machine"]["hosts"] = {"node1", "node2"};
  const Json found = compared_records(timed_record({10, 10}), slow);
  CHECK(found["slow_ranks"] == Json::array({1}));
  CHECK(column(found["causes"], "/category") == Json::array({"matmul"}));
  CHECK(found["causes"][0]["delta_ms"] == about(20));
  CHECK(says(found["verdict"], "In B, rank 1 on node2 is slow"));
  CHECK(says(compared_records(slow, timed_record({10, 10}))["verdict"], "In A, rank 1"));
}

TEST_CASE("the setting that explains a gap comes with the run that would confirm it") {
  const Json base = timed_record({10, 10});
  Json halved = timed_record({20, 21});
  halved["config"]["threads"] = 1;
  const Json threads = compared_records(base, halved);
  CHECK(threads["slow_ranks"].empty());
  CHECK(says(threads["verdict"], "B has fewer threads: 1 a rank, where A has 2"));
  const std::string command = threads["confirm"];
  CHECK(command.ends_with(" --threads 2"));
  CHECK(run_once(command.substr(command.find("run")))["id"] == base["id"]);

  Json sockets = timed_record({10, 10}, 9);
  sockets["machine"]["nccl_settings"] = {{"NCCL_P2P_DISABLE", "1"}};
  const Json link = compared_records(base, sockets);
  CHECK(column(link["causes"], "/category") == Json::array({"communication"}));
  CHECK(says(link["verdict"], "NCCL_P2P_DISABLE (unset in A, 1 in B)"));

  Json cool = base;
  Json hot = timed_record({15, 15});
  cool["gpu"] = hot["gpu"] = "NVIDIA H100";
  cool["telemetry"] = Json::array({{{"sm_clock_mhz", 1980}, {"power_cap_w", 700}}});
  hot["telemetry"] = Json::array({{{"sm_clock_mhz", 1200}, {"power_cap_w", 699}}});
  const Json clocks = compared_records(cool, hot);
  CHECK(says(clocks["verdict"], "SM clock (1980 MHz in A, 1200 MHz in B)."));
}

TEST_CASE("our own traces tell their configs apart, and keep no variable") {
  const TempDir dir;
  const std::string run = "run --model tiny --warmup 1 --steps 1 --env TOKEN=hush --trace ";
  run_once(run + dir / "a.json --batch 1");
  run_once(run + dir / "b.json --batch 16");
  CHECK(says(compared(dir / "a.json", dir / "b.json").dump(), "batch"));
  CHECK_FALSE(says(read_text(dir / "a.json"), "hush"));
}

TEST_CASE("a difference inside the noise has no cause") {
  Json noisy = timed_record({12, 12});
  noisy["step_ms"]["samples"] = {9, 14, 19};
  const Json found = compared_records(timed_record({10, 10}), noisy);
  CHECK(found["causes"].empty());
  CHECK(says(found["verdict"], "vary too much to decide"));
  CHECK(says(found["confirm"], "--repeat 5"));
}

TEST_CASE("sweeps line up config by config, and a config that broke fails the check") {
  const auto config = [](const std::string& id, const char* strategy, double matmul_ms) {
    Json record = timed_record({matmul_ms, matmul_ms});
    record["id"] = id;
    record["strategy"] = record["config"]["strategy"] = strategy;
    return record;
  };
  const Json a = {config("a", "zero0", 10), config("b", "zero1", 10), config("c", "zero3", 10)};
  Json b = {config("d", "zero3", 22), config("e", "zero0", 10), config("f", "zero2", 10)};
  const Json found = compared_records(a, b);
  CHECK(column(found["configs"], "/name") == Json{"tiny zero0", "tiny zero3"});
  CHECK(found["change"] == about(1));
  CHECK(found["causes"][0]["delta_ms"] == about(12));
  CHECK(notes(found, "B: 1 of its configs have no match"));

  const TempDir folder;
  b[0]["status"] = "OOM";
  write_text(folder / "a.json", a.dump());
  write_text(folder / "b.json", b.dump());
  const Finished check = parorch_cli(
      {"compare", folder / "a.json", folder / "b.json", "--fail-above", "5%", "--json"});
  CHECK(check.exit_code == 1);
  CHECK(says(check.json()["verdict"], "tiny zero3 ended ok in A and OOM in B"));
}

TEST_CASE("stored results, ours and parallelism-benchmark's, equal themselves") {
  for (const char* path :
       {"tests/data/results/schema1", "tests/data/results/parallelism-benchmark.json"}) {
    const Json found = compared(path, path);
    CHECK(found["causes"].empty());
    CHECK(found["change"] == 0);
    CHECK(found["configs"].size() > 2);
  }
  CHECK_THROWS_WITH(compared("tests/data/results/schema1", "H100"),
                    doctest::Contains("two of a kind"));
}

TEST_CASE("a real slow rank shows in the records of collectives") {
  const std::string comm = "comm --ranks 2 --sizes 1KB --iterations 7 --warmup 0";
  const Json found = compared_records(run_once(comm), run_once(comm + " --fault slow@1"));
  CHECK(found["causes"][0]["delta_ms"] > 30);
  CHECK(says(found["verdict"], "allreduce 1 KB"));
  CHECK(says(found["verdict"], "rank 1"));
}

TEST_CASE("hardware profiles differ by their figures") {
  CHECK(compared("h100", "hardware/H100.json")["causes"].empty());
  Json cabled = Json::parse(read_text("hardware/H100.json"));
  cabled["between_nodes"]["all-gather"] = {{"latency_us", 15}, {"gb_per_s", 40}};
  const std::string healthy = cabled.dump();
  cabled["between_nodes"]["all-gather"]["gb_per_s"] = 10;
  const Json link = compared_texts(healthy, cabled.dump());
  CHECK(column(link["causes"], "/category") == Json::array({"communication"}));
  CHECK(says(link["verdict"], "all-gather between nodes, 64 MB"));
  CHECK(link["change"] == about((6.4 + 0.015) / (1.6 + 0.015) - 1));
  CHECK(cause(compared("A40", "H100"), "matmul")["delta_ms"] < 0);
}

}  // namespace
}  // namespace parorch::test
