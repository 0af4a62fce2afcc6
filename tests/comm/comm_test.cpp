// `parorch comm` as a user runs it.
#include <doctest/doctest.h>

#include <nlohmann/json.hpp>
#include <set>

#include "tests/support/harness.hpp"

namespace parorch::test {
namespace {

constexpr const char* kOnTwoNodes = " --backend cpu --nodes 2 --ranks 4";

Json comm(const std::string& arguments, int exit_code = 0) {
  const TempDir folder;
  const Finished done =
      parorch_cli(words_of("comm --json " + arguments + " --out " + folder / "o"));
  REQUIRE_MESSAGE(done.exit_code == exit_code, done.err);
  Json records = done.json();
  if (arguments.find("--list") == std::string::npos)
    CHECK(parorch_cli({"merge", "--json", folder / "o"}).json().size() == records.size());
  return records;
}

Json column(const Json& records, const char* name) {
  Json values = Json::array();
  for (const Json& record : records) values.push_back(record.at(name));
  return values;
}

std::set<std::string> alarms_of(const Json& records) {
  std::set<std::string> alarms;
  for (const Json& record : records) {
    for (const Json& alarm : record.at("alarms"))
      alarms.insert(alarm.at("kind").get<std::string>() + alarm.at("ranks").dump());
  }
  return alarms;
}

void verify_everything(const std::string& where) {
  const Json records =
      comm(where + " --collective all --op all --dtype all --sizes 1000 --iterations 1 --warmup 0");
  CHECK(records.size() == 3 * 5 * 7 + 7 * 7 + 1);
  for (const Json& record : records) CHECK_MESSAGE(record.at("verified") == true, record.dump());
}

}  // namespace

TEST_CASE("every collective, operation and type verifies on 2, 3 and 4 CPU ranks") {
  for (const char* ranks : {"2", "3", "4"})
    verify_everything(std::string("--backend cpu --ranks ") + ranks);
}

TEST_CASE("every collective, operation and type verifies on 2 NCCL ranks") {
  const std::string worker = built("parorch-worker-cuda");
  if (!std::filesystem::exists(worker) ||
      Child({worker, "--describe"}).wait().out.find("uuid") == std::string::npos)
    return skip("there is no GPU");
  verify_everything("--backend cuda --ranks 2 --share-gpus");
}

TEST_CASE("sizes and bandwidths follow nccl-tests") {
  const Json records =
      comm("--backend cpu --ranks 4 --collective all --sizes 512KB --iterations 2 --warmup 0");
  const std::vector<std::pair<int, double>> parts_and_factors = {
      {1, 1.5},  {4, 0.75}, {1, 0.75}, {1, 1}, {1, 1}, {4, 0.75},
      {1, 0.75}, {4, 0.75}, {4, 0.75}, {0, 0}, {1, 1}};
  for (std::size_t i = 0; i < parts_and_factors.size(); ++i) {
    const Json& record = records.at(i);
    INFO(record.dump());
    const int total = parts_and_factors[i].first * 512 * 1024;
    CHECK(record.at("total_bytes") == total);
    CHECK(record.at("latency_us").at("samples").size() == 2);
    if (total == 0) continue;
    const double gb_per_s = total / record["latency_us"]["median"].get<double>() / 1e3;
    CHECK(record["algbw_gb_per_s"].get<double>() / gb_per_s == doctest::Approx(1));
    CHECK(record["busbw_gb_per_s"].get<double>() / gb_per_s ==
          doctest::Approx(parts_and_factors[i].second));
  }
  CHECK(column(comm("--list --sizes 1KB:20KB:4,1.5MB"), "bytes") ==
        Json{1024, 4096, 16384, 1572864});
}

TEST_CASE("one wrong element fails its group and not the sibling") {
  const Json records =
      comm(std::string("--group within_node --sizes 4KB --fault wrong@3") + kOnTwoNodes, 1);
  CHECK(column(records, "verified") == Json{true, false});
  CHECK(says(records[1]["error"], "rank 3: element 512"));
  CHECK(says(records[1]["error"], "1 of 1024 wrong"));
}

TEST_CASE("a hang or a death in one task is its record, and the next task runs") {
  const std::string both = "--backend cpu --ranks 3 --collective allreduce,barrier --sizes 1KB ";
  const Json hung = comm(both + "--fault hang@1:0 --stall-timeout 3", 1);
  CHECK(column(hung, "status") == Json{"timeout", "ok"});
  CHECK(hung[0]["failure"]["rank"] == 1);
  const Json killed = comm(both + "--fault kill@2:1", 1);
  CHECK(column(killed, "status") == Json{"ok", "crash"});
  CHECK(killed[1]["failure"]["rank"] == 2);
}

TEST_CASE("a slowed rank is named, and a healthy group gets no alarm") {
  for (const std::string kind : {"--ranks 2", "--ranks 4", "--ranks 4 --pairs"}) {
    INFO(kind);
    const std::string run = "--backend cpu --sizes 1KB --iterations 7 --warmup 0 --strict " + kind;
    CHECK(alarms_of(comm(run + " --fault slow@1", 1)) == std::set<std::string>{"slow_rank[1]"});
    CHECK(alarms_of(comm(run)).empty());
  }
}

TEST_CASE("--like has the experts' all-to-alls, of ids and of rows") {
  std::set<std::string> types;
  for (const Json& record :
       comm("--backend cpu --like tests/data/reference/mixtral-tiny --ep 2 --iterations 1")) {
    if (record["collective"] != "alltoallsingle") continue;
    CHECK(record["group"] == "expert");
    types.insert(record["dtype"].get<std::string>());
  }
  CHECK(types == std::set<std::string>{"float32", "int32"});
}

TEST_CASE("--like measures what a step sends, in the step's groups") {
  const Json zero3 = comm("--backend cpu --like tiny --strategy zero3 --ranks 2 --iterations 1");
  const Json names = column(zero3, "collective");
  for (const char* name : {"allgather", "reducescatter"})
    CHECK(std::count(names.begin(), names.end(), name) > 0);
  std::map<std::string, std::set<Json>> groups;
  for (const Json& record :
       comm("--backend cpu --like tiny --tp 2 --pp 2 --iterations 1 --warmup 0")) {
    groups[record["group"]].insert(record["members"]);
    CHECK(record["calls_per_step"] > 0);
  }
  CHECK(groups["tensor"] == std::set<Json>{{0, 1}, {2, 3}});
  CHECK(groups["pipeline"] == std::set<Json>{{0, 2}, {1, 3}});
}

TEST_CASE("a file of named tasks lists without its machine, and runs on another") {
  const std::string file = "tests/data/comm/tasks.yaml";
  const Json listed = comm(file + " --list");
  CHECK(listed.size() == 16 + 2);
  CHECK(listed.back()["group_size"] == 16);
  CHECK(listed.back()["latency_us"].is_null());

  const Json records = comm(file + kOnTwoNodes);
  CHECK(column(records, "task") == Json{"shards", "shards", "gradients", "gradients"});
  CHECK(column(records, "members") == Json{{0, 1}, {2, 3}, {0, 2}, {1, 3}});
  CHECK(column(records, "bytes") == Json{800, 800, 6144, 6144});
  CHECK(column(records, "verified") == Json{nullptr, nullptr, true, true});
  for (const char* word : {"jax", "rccl", "butterfly", "pretend"})
    CHECK(says(records[3]["notes"].dump(), word));
}

TEST_CASE("the older format's combined mode is two tasks") {
  const std::string file = "tests/data/comm/older.yaml";
  CHECK(column(comm(file + " --list"), "group_size") == Json{4, 4, 4, 3});
  const Json records = comm(file + kOnTwoNodes);
  CHECK(column(records, "group") ==
        Json{"within_node", "within_node", "across_node", "across_node"});
  CHECK(column(records, "verified") == Json{true, true, true, true});
  for (const char* word : {"jax", "vtune"}) CHECK(says(records[0]["notes"].dump(), word));
}

TEST_CASE("a bad file exits 2 with the line") {
  const std::string good = R"(device_type: cpu
order_of_run: [a]
a:
  comm_group: flatview
  device_ids_per_node: [0]
  collective:
    collective_name: allreduce
    iterations: 2
    payload:
      count: 4
      buffer_size: 16
)";
  for (const Words& change : {Words{"allreduce", "alreduce", ":7: collective_name", "allreduce"},
                              {"16", "1KB", ":11: buffer_size", "count 4"},
                              {"[0]", "[0, 9999]", ":5: device_ids_per_node", "9999"},
                              {"[0]", "[0, 0]", ":5:", "twice"},
                              {"[a]", "[a, b]", ":2: order_of_run", "\"b\""},
                              {"iterations", "iteratons", ":8:", "iterations"},
                              {"[0]", "[0", "bad.yaml:", "not valid YAML"}}) {
    const TempDir folder;
    std::string text = good;
    write_text(folder / "bad.yaml",
               text.replace(text.find(change[0]), change[0].size(), change[1]));
    const Finished done = parorch_cli({"comm", folder / "bad.yaml", "--out", folder / "out"});
    INFO(done.err);
    CHECK(done.exit_code == 2);
    CHECK((says(done.err, change[2]) && says(done.err, change[3])));
    CHECK_FALSE(std::filesystem::exists(folder / "out"));
  }
}

TEST_CASE("bad flags exit 2") {
  for (const char* flags :
       {"--collective nope", "--sizes 1GB:1KB", "--sizes 3", "--sizes 1XB", "--tp 2",
        "--ranks 3 --nodes 2", "--pairs --ranks 1", "--like tiny --ranks 1", "--fault slow@9",
        "--like tiny --sizes 1KB", "absent.yaml"}) {
    INFO(flags);
    CHECK(parorch_cli(words_of("comm --list --backend cpu") + words_of(flags)).exit_code == 2);
  }
}

TEST_CASE("every collective lists and runs from a file in the manner of DLcomm's examples") {
  const std::string file = "tests/data/comm/every-collective.yaml";
  const Json listed = comm(file + " --list");
  CHECK(listed.size() == 10 * 2);
  CHECK(listed.front()["group_size"] == 512);

  const Json records = comm(file + kOnTwoNodes + " --iterations 1 --warmup 0");
  std::set<std::string> collectives;
  for (const Json& record : records) {
    CHECK_MESSAGE(record["verified"] == true, record["task"]);
    collectives.insert(record["collective"].get<std::string>());
  }
  CHECK(collectives.size() == 10);
}

TEST_CASE("the older format runs only the mode that it names") {
  const std::string file = "tests/data/comm/older-annotated.yaml";
  CHECK(column(comm(file + " --list"), "group_size") == Json{6, 6, 6, 3, 3});
  const Json records = comm(file + kOnTwoNodes);
  CHECK(column(records, "bytes") == Json{1024, 1024, 1024, 1024});
  CHECK(column(records, "verified") == Json{true, true, true, true});
}

TEST_CASE("a file for the CPU may name cores that only its own machine has") {
  const std::string file = "tests/data/comm/host-memory.yaml";
  CHECK(column(comm(file + " --list"), "group_size") == Json{3, 3, 6});
  const Json records = comm(file + kOnTwoNodes);
  CHECK(column(records, "task") == Json{"Local", "Local", "all_ranks"});
  CHECK(column(records, "verified") == Json{true, true, true});
}

}  // namespace parorch::test
