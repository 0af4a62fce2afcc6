#include <doctest/doctest.h>

#include <nlohmann/json.hpp>

#include "common/analysis/cost.hpp"
#include "common/base/json_file.hpp"
#include "tests/support/harness.hpp"

namespace parorch::test {
namespace {

Hardware cluster(const std::string& text) {
  return hardware_from(parse_json(text, "mine.json"), "mine.json");
}

TEST_CASE("each built-in profile knows its device, and says where its figures are from") {
  for (const std::string& name : built_in_hardware_names()) {
    const Hardware hardware = load_hardware(name);
    CHECK(hardware.name == name);
    CHECK(hardware.sources.size() == 5);
    CHECK(hardware_of_device("NVIDIA " + hardware.device).value_or(Hardware()).name == name);
    CHECK(hardware.peak_tflops == (name == "H100" ? 989 : hardware.bf16_tflops));
    const bool ampere = name.starts_with('A') || name == "RTX-A6000";
    CHECK(hardware.fp8_speedup == (ampere ? 0 : 2));
    const std::string text = hardware_text(hardware);
    CHECK(hardware_text(cluster(text)) == text);
  }
  CHECK(built_in_hardware_names().size() == 14);
  for (const char* other : {"NVIDIA A100 80GB PCIe", "NVIDIA L40", "NVIDIA H200 NVL",
                            "NVIDIA GeForce RTX 4090 Laptop GPU", ""}) {
    CHECK(!hardware_of_device(other));
  }
  CHECK(hardware_of_device("NVIDIA GH200 120GB").value_or(Hardware()).name == "GH200");
  CHECK(load_hardware("h100 pcie").name == "H100-PCIe");
  CHECK(load_hardware("4090").name == "RTX-4090");
}

TEST_CASE("a stored profile's text, which is in projected records' ids, stays as it is") {
  const char* file = "tests/data/stored-1c44c11/hardware.json";
  const Hardware hardware = load_hardware(file);
  CHECK(hardware_text(hardware) == read_text(file));
  CHECK(hardware.peak_tflops == hardware.bf16_tflops);
  CHECK(hardware.fp8_speedup == 0);
}

TEST_CASE("a profile has its messages' figures for all-to-all, unless it has others") {
  Hardware hardware = load_hardware("H100");
  CHECK(hardware_text(hardware).find("all-to-all") == std::string::npos);
  hardware.between_nodes.back().gb_per_s = 7;
  const Hardware again = cluster(hardware_text(hardware));
  CHECK(again.between_nodes.back().gb_per_s == 7);
  CHECK(again.inside_node.back().gb_per_s == 370);
}

TEST_CASE("a cluster's plain fields change what they name") {
  Hardware same = cluster("{gpu: 'h100', gpu_gb: 80, network_gbit_per_node: null}");
  CHECK(same.name == "mine");
  same.name = "H100";
  same.sources = load_hardware("H100").sources;
  CHECK(hardware_text(same) == hardware_text(load_hardware("H100")));

  const Hardware thin = cluster(
      "{gpu: 'H100', gpus_per_node: 4, network_gbit_per_node: 400, nics_per_node: 2, gpu_gb: 96, "
      "host_gb_per_node: 1000, intra_node_gb_per_s: 200}");
  CHECK(thin.links().network(Exchange::message, 2).gb_per_s == doctest::Approx(0.9 * 50 / 4));
  CHECK(thin.links(1).network(Exchange::message, 2).gb_per_s == doctest::Approx(0.9 * 50 / 2));
  CHECK(thin.links().inside(Exchange::all_gather).gb_per_s == doctest::Approx(160));
  CHECK(thin.memory_bytes == doctest::Approx(102e9).epsilon(0.005));
  CHECK(thin.host_bytes == 250'000'000'000);
  CHECK(says(thin.sources.at("between_nodes"), "network_gbit_per_node 400"));
  CHECK(cluster("{gpu: 'A100', intra_node: 'PCIe4'}").links().inside_node.front().gb_per_s == 8);
  CHECK(cluster("{gpu: 'A40', gpu_gb: 48}").memory_bytes == load_hardware("A40").memory_bytes);
}

TEST_CASE("a cluster's rates also move a profile that has timings") {
  const auto ms = [](const Hardware& hardware, const Computation& computation) {
    return CostModel(hardware, DType::bf16, 8).computation_ms(computation);
  };
  const Hardware stock = load_hardware("H100");
  const Computation matmul{"matmul-nn", {{8192, 8192, 8192}, 1.1e12, 0}};
  const Hardware capped = cluster("{gpu: 'H100', speed: 0.5}");
  CHECK(ms(capped, matmul) == doctest::Approx(2 * ms(stock, matmul)).epsilon(0.01));
  CHECK(capped.peak_tflops == 989);
  const Hardware other = cluster("{gpu: 'H100', bf16_tflops: 494.5, memory_gb_per_s: 1675}");
  CHECK(cluster(hardware_text(other)).peak_tflops == 494.5);
  CHECK(ms(other, matmul) == doctest::Approx(ms(capped, matmul)));
  const Computation update{"adamw", {{4'000'000'000, 1, 1}, 0, 4e9}};
  CHECK(ms(other, update) == doctest::Approx(2 * ms(stock, update)).epsilon(0.01));
}

TEST_CASE("a cluster's bad field is named, with its remedy") {
  for (const auto& [text, remedy] : std::map<std::string, std::string>{
           {"{gpu: 'MI300X'}", "name the nearest"},
           {"{gpu: null}", "gpu must be a built-in profile"},
           {"{gpu: 'H100', gpu_per_node: 8}", "the nearest is gpus_per_node"},
           {"{gpu: 'H100', gpus_per_node: 2.5}", "mine.json: gpus_per_node must be"},
           {"{gpu: 'H100', network_gbit_per_node: 0}", "network_gbit_per_node must be from"},
           {"{gpu: 'H100', network_gbit_per_node: 'fast'}", "network_gbit_per_node must be"},
           {"{gpu: 'H100', speed: 90}", "speed must be from 0.05 to 2"},
           {"{gpu: 'H100', network: 'wifi'}", "infiniband"},
           {"{gpu: 'H100', network: 'tcp'}", "needs network_gbit_per_node"},
           {"{gpu: 'A40', intra_node: 'nvlink'}", "needs intra_node_gb_per_s"},
           {"{gpus_per_node: 8}", "describe a cluster as"}}) {
    CHECK_THROWS_WITH(cluster(text), doctest::Contains(remedy.c_str()));
  }
}

TEST_CASE("each published cluster has its file, with the figures that its source states") {
  const Json clusters = read_json_file("bench/published/clusters.json");
  CHECK(clusters.size() == 10);
  for (const auto& item : clusters.items()) {
    const Json& stated = item.value();
    const Hardware hardware = load_hardware("bench/clusters/" + item.key() + ".json");
    CHECK(says(hardware.device, stated["gpu"]));
    if (const Json& gb = stated["gpu_gb"]; gb.is_number())
      CHECK(hardware.memory_bytes == doctest::Approx(gb.get<double>() * (1 << 30)).epsilon(0.02));
    if (const Json& gbit = stated["network_gbit_per_node"]; gbit.is_number())
      CHECK(hardware.between_nodes.front().gb_per_s == doctest::Approx(0.9 * gbit.get<int>() / 64));
  }
}

}  // namespace
}  // namespace parorch::test
