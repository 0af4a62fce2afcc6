// Core binding: planned on made-up machines, and seen to hold on this one.
#include <doctest/doctest.h>
#include <hwloc.h>

#include <nlohmann/json.hpp>
#include <random>
#include <set>

#include "common/base/cpus.hpp"
#include "common/base/error.hpp"
#include "common/config/resolve.hpp"
#include "orchestrator/binding/gpu_buses.hpp"
#include "orchestrator/binding/topology.hpp"
#include "orchestrator/host/cores.hpp"
#include "tests/support/sweeps.hpp"

namespace parorch::test {
namespace {

/// Numbered as Linux does: a core's second hardware thread is 108 after its first.
constexpr const char* kTwoSockets = "package:2 [numa] core:54 pu:2(indexes=2*108:1*2)";
constexpr const char* kFourNodes = "package:2 group:2 [numa] core:4 pu:1";

NodeLayout layout_of(const char* variable, const std::string& value, const Words& buses = {}) {
  setenv(variable, value.c_str(), 1);
  const Topology topology(buses);
  unsetenv(variable);
  return topology.layout();
}

/// With a GPU at each of these NUMA nodes.
NodeLayout machine(const char* description, const std::vector<int>& gpu_nodes = {}) {
  NodeLayout node = layout_of("HWLOC_SYNTHETIC", description);
  for (const int numa : gpu_nodes)
    node.gpus.push_back(
        {"bus", std::ranges::find(node.cores, numa, &PhysicalCore::numa_node)->socket, numa});
  return node;
}

/// As a cpuset does.
NodeLayout within(NodeLayout node, const char* list) {
  const std::vector<int> allowed = parse_cpus(list).value_or(std::vector<int>());
  for (PhysicalCore& core : node.cores)
    std::erase_if(core.cpus, [&](int cpu) { return std::ranges::count(allowed, cpu) == 0; });
  std::erase_if(node.cores, [](const PhysicalCore& core) { return core.cpus.empty(); });
  return node;
}

Json planned(const NodeLayout& node, BindRequest request, const char* field = "/cores") {
  request.apart = request.split = true;
  request.on_gpu = !node.gpus.empty();
  return column(plan_binding(node, request), field);
}

Json list(const Words& words) { return words; }

TEST_CASE("lists of CPUs") {
  CHECK(parse_cpus("4-6, 1") == std::vector{4, 5, 6, 1});
  CHECK(format_cpus({4, 5, 6, 1, 9, 10}) == "4-6,1,9-10");
  for (const char* bad : {"", "1,", "3-1", "-1", "1-", "0-3,2", "a", "1 2", "0-99999999999"})
    CHECK_MESSAGE(!parse_cpus(bad), bad);
}

TEST_CASE("binding is off unless asked for, and then makes another config") {
  const Resolved usual = resolve_config({{"model", "tiny"}});
  CHECK(usual.config.bind == Bind::none);
  CHECK(resolve_config({{"model", "tiny"}, {"bind", "none"}}).id == usual.id);
  CHECK(resolve_config({{"model", "tiny"}, {"bind", "auto"}}).id != usual.id);
  CHECK(resolve_config({{"bind_cores", 3}}).config.bind == Bind::automatic);
  CHECK_THROWS_AS(resolve_config({{"bind_cores", "0-3,3"}}), InputError);
}

TEST_CASE("two sockets: each rank gets whole cores beside its GPU") {
  const NodeLayout node = machine(kTwoSockets, {1, 0, 1, 0});
  CHECK(planned(node, {.ranks = 4}) ==
        list({"54-80,162-188", "0-26,108-134", "81-107,189-215", "27-53,135-161"}));
  CHECK(planned(node, {.ranks = 2}, "/numa_nodes") == Json::parse("[[1], [0]]"));
  CHECK(planned(node, {}, "/launch_cores") == list({"54,162"}));
  CHECK(planned(node, {}, "/optimizer_cores") == list({"55-107,163-215"}));
  CHECK(planned(node, {.ranks = 2}, "/launch_cores") == list({"54-55,162-163", "0-1,108-109"}));
  CHECK(planned(node, {.reserved = 4, .ranks = 2}) == list({"56-107,164-215", "2-53,110-161"}));
  CHECK(planned(node, {.copies = 2, .copy = 1}) == list({"81-107,189-215"}));
  CHECK(planned(node, {.ranks = 4}, "/notes") == Json::parse("[[], [], [], []]"));
  CHECK(planned(machine(kFourNodes, {3, 2, 1, 0}), {.ranks = 4}) ==
        list({"12-15", "8-11", "4-7", "0-3"}));
  CHECK(planned(machine(kTwoSockets), {.ranks = 2}) == list({"0-53,108-161", "54-107,162-215"}));
}

TEST_CASE("two sockets: bind_cores is split in the order written") {
  const NodeLayout node = machine(kTwoSockets, {0, 1});
  CHECK(planned(node, {.cpus = "0-53,54-107", .ranks = 2}) == list({"0-53", "54-107"}));
  CHECK(planned(node, {.cpus = "0-3,108-111", .ranks = 2}) == list({"0-1,108-109", "2-3,110-111"}));
  const BindRequest crossed{.cpus = "54-107,0-53", .ranks = 2};
  CHECK(planned(node, crossed) == list({"54-107", "0-53"}));
  CHECK(says(planned(node, crossed, "/notes/0")[0], "another socket"));
  CHECK_THROWS_AS(planned(node, {.cpus = "0", .ranks = 2}), InputError);
  CHECK_THROWS_AS(planned(node, {.reserved = 108}), InputError);
}

TEST_CASE("two sockets: nothing leaves the cpuset or the quota") {
  NodeLayout node = machine(kTwoSockets, {0, 1});
  CHECK(planned(within(node, "8-15,60-63"), {.ranks = 2}) == list({"8-15", "60-63"}));
  CHECK(planned(within(node, "8-15"), {.ranks = 2}) == list({"8-11", "12-15"}));
  CHECK(planned(within(node, "8-22,60"), {.ranks = 2}) == list({"8-15", "16-22,60"}));
  CHECK(planned(within(node, "8,116"), {.ranks = 2}) == list({"8", "116"}));
  CHECK_THROWS_AS(planned(within(node, "8-15"), {.cpus = "0-9"}), InputError);
  node.quota_cpus = 8;
  CHECK(planned(node, {.ranks = 2}) == list({"0-1,108-109", "54-55,162-163"}));
}

TEST_CASE("on any cpuset, ranks that can have cores of their own do") {
  std::mt19937 random(9);  // NOLINT(*-msc51-cpp)
  const NodeLayout whole = machine(kTwoSockets, {0, 0, 1, 0, 1});
  for (int round = 0; round < 300; ++round) {
    NodeLayout node = whole;
    const unsigned rarity = 1 + random() % 12;
    std::erase_if(node.cores, [&](const PhysicalCore&) { return random() % rarity != 0; });
    const auto ranks = static_cast<int>(1 + random() % 8);
    const auto reserved = static_cast<int>(random() % 3);
    if (std::ssize(node.cores) < ranks + reserved) continue;
    std::set<int> free;
    for (const PhysicalCore& core : node.cores) free.insert(core.cpus.front());
    for (const RankBinding& rank :
         plan_binding(node, {true, "", reserved, ranks, 1, 0, round % 2 == 0, true})) {
      REQUIRE(std::ssize(rank.cpus) == 2 * rank.physical_cores);
      REQUIRE((!rank.launch.empty() && !rank.optimizer.empty()));
      for (int i = 0; i < rank.physical_cores; ++i) REQUIRE(free.erase(rank.cpus[i]) == 1);
    }
    CHECK(std::ssize(free) >= reserved);
  }
}

TEST_CASE("a GPU's socket comes from the PCI tree") {
  const TempDir folder;
  hwloc_topology_t topology = nullptr;
  hwloc_topology_init(&topology);
  hwloc_topology_set_synthetic(topology, "package:2 [numa] core:2 pu:1");
  hwloc_topology_load(topology);
  hwloc_topology_export_xml(topology, (folder / "node.xml").c_str(), 0);
  hwloc_topology_destroy(topology);
  std::string xml = read_text(folder / "node.xml");
  // As the last child of the second package.
  xml.insert(xml.rfind("</object>", xml.rfind("</object>") - 1),
             R"(<object type="PCIDev" pci_busid="0000:ca:00.0" gp_index="99" )"
             R"(pci_type="0302 [10de:2330] [10de:16c1] a1"/>)");
  write_text(folder / "node.xml", xml);
  const NodeLayout node =
      layout_of("HWLOC_XMLFILE", folder / "node.xml", {"0000:ca:00.0", "0000:01:00.0"});
  CHECK(node.gpus.at(0).socket == 1);
  CHECK(node.gpus.at(0).numa_node == 1);
  CHECK(node.gpus.at(1).socket == -1);
  CHECK(planned(node, {}) == list({"2-3"}));
  CHECK(says(planned(node, {.ranks = 2}, "/notes").dump(), "not known which socket"));
}

TEST_CASE("the GPUs are found in CUDA's order, without those that are hidden") {
  const TempDir root;
  std::filesystem::create_directory(root / "dev");
  const auto add = [&](const std::string& bus, const std::string& minor, const char* model) {
    const std::string folder = root / ("proc/driver/nvidia/gpus/" + bus);
    std::filesystem::create_directories(folder);
    write_text(folder + "/information",
               std::string("Model: \t\t ") + model + "\nGPU UUID: \t GPU-" + minor +
                   "abc\nBus Location: \t " + bus + "\nDevice Minor: \t " + minor + "\n");
    if (minor != "1") write_text(root / ("dev/nvidia" + minor), "");
  };
  add("0000:ca:00.0", "0", "NVIDIA A40");
  add("0000:31:00.0", "1", "NVIDIA A40");
  add("0000:17:00.0", "2", "NVIDIA A40");
  const auto visible = [&](const char* handles) {
    return gpu_buses({{"CUDA_VISIBLE_DEVICES", handles}}, root.path());
  };
  CHECK(gpu_buses({}, root.path()) == Words{"0000:17:00.0", "0000:ca:00.0"});
  CHECK(visible("1,GPU-2a") == Words{"0000:ca:00.0", "0000:17:00.0"});
  CHECK(visible("MIG-1").empty());
  add("0000:01:00.0", "3", "NVIDIA L4");
  CHECK(visible("0").empty());
  CHECK(gpu_buses({{"CUDA_DEVICE_ORDER", "PCI_BUS_ID"}}, root.path()).size() == 3);
}

TEST_CASE("the record shows the binding, and an outside program is told it") {
  const TempDir folder;
  const Finished run = parorch_cli(
      words_of("exec --ranks 2 --bind-cores 0-53,54-107 --reserve-cores 2 --json --out") +
          Words{folder / "out", "--", "sh", "-c",
                "echo $PARORCH_LAUNCH_CORES $PARORCH_OPTIMIZER_CORES >$0/$RANK", folder.path()},
      {{"HWLOC_SYNTHETIC", kTwoSockets}});
  REQUIRE_MESSAGE(run.exit_code == 0, run.err);
  CHECK(column(run.json()["binding"], "/cores") == list({"1-53", "55-107"}));
  CHECK(column(run.json()["binding"], "/numa_nodes") == Json::parse("[[0], [1]]"));
  CHECK(says(run.json()["notes"][0], "only planned"));
  CHECK(read_text(folder / "1") == "55 56-107\n");
}

TEST_CASE("ranks really run on their cores") {
  const TempDir folder;
  const auto exec = [&](const std::string& flags) {
    return parorch_cli(words_of("exec --ranks 2 --json " + flags) +
                       Words{"--out", folder / "out", "--", "sh", "-c",
                             "grep Cpus_allowed_list /proc/self/status | cut -f2 >$0/$RANK",
                             folder.path()});
  };
  CHECK(exec("").json()["binding"].is_null());
  const Json binding = exec("--bind auto").json()["binding"];
  for (const int rank : {0, 1})
    CHECK(read_text(folder / std::to_string(rank)) == binding[rank].value("cores", "") + "\n");
  if (usable_cores().size() > 1) CHECK(binding[0]["cores"] != binding[1]["cores"]);

  const Finished foreign = exec("--bind-cores 8000-8001");
  CHECK(foreign.exit_code == 2);
  CHECK(says(foreign.err, "bind_cores names 8000-8001, and only the CPUs"));
  const Finished trained = parorch_cli(
      words_of("run --model tiny --backend cpu --steps 2 --strategy zero2 --offload optimizer "
               "--json --bind-cores " +
               std::to_string(usable_cores().back()) + " --out " + folder / "out"));
  REQUIRE_MESSAGE(trained.exit_code == 0, trained.err);
  CHECK(trained.json()["binding"][0]["optimizer_cores"] == std::to_string(usable_cores().back()));
}

}  // namespace
}  // namespace parorch::test
