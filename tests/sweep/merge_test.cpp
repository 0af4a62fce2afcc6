#include <doctest/doctest.h>

#include "tests/support/sweeps.hpp"

namespace parorch::test {
namespace {

constexpr const char* kOurs = "tests/data/results/schema1";
constexpr const char* kTheirs = "tests/data/results/parallelism-benchmark.json";

TEST_CASE("merge takes both formats in any order, once each, and names what it skips") {
  const TempDir dir;
  write_text(dir / "cut.json", read_text(kTheirs).substr(0, 300));
  write_text(dir / "foreign.json", R"({"n_layer": 12})");
  // The same records with their fields in another order, and one of them as Python writes a NaN.
  write_text(dir / "sorted.json", nlohmann::json::parse(read_text(kTheirs)).dump());
  write_text(dir / "one.json",
             R"({"status": "ok", "strategy": "zero0", "model_size": "10B", "loss": NaN})");

  const Finished one_way = parorch_cli({"merge", kOurs, kTheirs, dir.path(), "--json"});
  CHECK(one_way.exit_code == 0);
  CHECK(one_way.json().size() == 3 + 4 + 1);
  CHECK(says(one_way.err, "cut.json"));
  CHECK(says(one_way.err, "foreign.json"));
  CHECK(parorch_cli({"merge", dir.path(), kTheirs, kTheirs, kOurs}).out == one_way.out);
  CHECK(parorch_cli({"merge", dir / "absent"}).exit_code == 2);
}

TEST_CASE("many files are read side by side, and none is missed") {
  const TempDir dir;
  Json record = Json::parse(read_text(kTheirs))[0];
  for (int i = 0; i < 400; ++i) {
    record["seq_len"] = i;
    write_text(dir / (std::to_string(i) + ".json"), i == 277 ? "{" : record.dump());
  }
  const Finished merged = parorch_cli({"merge", dir.path()});
  CHECK(merged.json().size() == 399);
  CHECK(says(merged.err, "277.json"));
}

TEST_CASE("kinds of machine stay apart, and equal nodes share a table") {
  const TempDir dir;
  Json record = Json::parse(read_text(std::string(kOurs) + "/results.json"))[2];
  REQUIRE(record["status"] == "ok");
  Json records = Json::array({record});
  record["machine"]["hosts"] = {"other-node"};
  record["strategy"] = "zero1";
  record["throughput_samples_per_sec"] = 1e9;
  records.push_back(record);
  record["machine"]["kind"] = "another";
  record["strategy"] = "zero2";
  record["throughput_samples_per_sec"] = 1;
  records.push_back(record);
  write_text(dir / "in.json", records.dump());

  const std::string table = parorch_cli({"merge", dir / "in.json", "--out", dir / "out"}).out;
  CHECK(says(table, "fastest: zero1"));
  CHECK(says(table, "fastest: zero2"));
  CHECK_FALSE(says(table, "fastest: zero3"));
  CHECK(parorch_cli({"merge", kTheirs, "--out", dir / "out"}).exit_code == 0);
  CHECK(Json::parse(read_text(dir / "out/results.json")).size() == 3 + 4);
}

}  // namespace
}  // namespace parorch::test
