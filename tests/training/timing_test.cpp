// The breakdown, the trace and `duration`, as a user gets them.
#include <doctest/doctest.h>

#include <nlohmann/json.hpp>
#include <set>

#include "tests/support/harness.hpp"

namespace parorch::test {
namespace {

Finished run_tiny(const TempDir& out, const std::string& flags, const Words& more = {}) {
  return parorch_cli(Words{"run", "--json", "--out", out / "out"} +
                     words_of("--backend cpu --model tiny --warmup 1 " + flags) + more);
}

TEST_CASE("each rank's breakdown adds up to its step, and the trace has every rank") {
  const TempDir out;
  const Json record =
      run_tiny(out, "--steps 2 --ranks 4 --pp 2 --strategy zero3", {"--trace", out / "t.json"})
          .json();
  REQUIRE(record["breakdown"].size() == 4);
  for (const Json& rank : record["breakdown"]) {
    double sum_ms = 0;
    for (const Json& ms : rank["categories_ms"]) sum_ms += ms.get<double>();
    CHECK(sum_ms == doctest::Approx(rank["step_ms"].get<double>()).epsilon(0.01));
    CHECK(rank["categories_ms"]["matmul"] > 0);
    CHECK(rank["bubble_ms"] > 0);
    CHECK(rank["communication_ms"]["exposed"] <= rank["communication_ms"]["total"]);
  }
  CHECK(record.dump().find("timeline") == std::string::npos);

  std::set<std::pair<int, std::string>> seen;
  const Json trace = Json::parse(read_text(out / "t.json"));
  for (const Json& event : trace["traceEvents"]) {
    if (event["ph"] == "X" && event["dur"] > 0) seen.emplace(event["pid"], event["name"]);
  }
  for (int rank = 0; rank < 4; ++rank) {
    for (const char* name : {"matmul", "all-gather", "send"}) CHECK(seen.contains({rank, name}));
  }
}

TEST_CASE("a trace that could not be written is refused before the run") {
  const TempDir out;
  CHECK(run_tiny(out, "--trace", {out.path()}).exit_code == 2);
  out.put("mine.json", "[1]");
  CHECK(says(run_tiny(out, "--trace", {out / "mine.json"}).err, "not a trace"));
  CHECK(read_text(out / "mine.json") == "[1]");
  CHECK(run_tiny(out, "--trace", {out / "x.json", "--output", out / "x.json"}).exit_code == 2);
  CHECK(run_tiny(out, "--fault nan@0:0 --trace", {out / "t.json"}).exit_code == 2);
  CHECK(!std::filesystem::exists(out / "out"));
  for (int i = 0; i < 2; ++i)
    CHECK(run_tiny(out, "--steps 1 --trace", {out / "again.json"}).exit_code == 0);
}

TEST_CASE("duration takes the place of steps, on all ranks alike") {
  const TempDir out;
  const Json record = run_tiny(out, "--ranks 2 --steps 1000000 --duration 0.5").json();
  REQUIRE(record["status"] == "ok");
  double timed_ms = 0;
  for (const Json& ms : record["step_ms"]["samples"]) timed_ms += ms.get<double>();
  CHECK(timed_ms >= 500);
  CHECK(record["loss"].size() == record["step_ms"]["samples"].size() + 1);
  CHECK(record["config"]["timeout"] == 600.5);
}

}  // namespace
}  // namespace parorch::test
