#include <doctest/doctest.h>

#include "common/analysis/hardware.hpp"

namespace parorch::test {
namespace {

constexpr double kMiB = 1 << 20;

double bus_gb_per_s(const Links& links, const Transfer& transfer, int on_node) {
  return transfer.sent_bytes() / links.transfer_ms(transfer, on_node) / 1e6;
}

TEST_CASE("a profile with only wires has a ring's traffic and log2 latencies, as probe fits them") {
  Links links;
  links.inside_node.fill({8, 240});
  links.between_nodes.fill({15, 20});
  const Transfer gather{Exchange::all_gather, 16, 16e9};
  CHECK(links.transfer_ms(gather, 16) == doctest::Approx(15e3 / 240 + 4 * 0.008));
  CHECK(links.transfer_ms(gather, 4) == doctest::Approx(15e3 / 80 + 4 * 0.015));
  CHECK(links.transfer_ms(gather, 1) == doctest::Approx(15e3 / 20 + 4 * 0.015));
  CHECK(links.transfer_ms({Exchange::all_reduce, 16, 16e9}, 4) ==
        doctest::Approx(30e3 / 80 + 4 * 0.015));
  CHECK(links.transfer_ms({.bytes = 1e9}, 1) == doctest::Approx(1e3 / 20 + 0.015));
  // An all-to-all that spans nodes sends most of its bytes through each rank's adapter.
  CHECK(links.transfer_ms({Exchange::all_to_all, 8, 8e9}, 8) == doctest::Approx(0.008 + 7e3 / 240));
  CHECK(links.transfer_ms({Exchange::all_to_all, 64, 64e9}, 8) ==
        doctest::Approx(0.015 + 56e3 / 20));
}

// Measured by Stas Bekman for his book Machine Learning Engineering; no profile was fitted to them.
TEST_CASE(
    "all-reduce on 8 H200 is far below its peak at 1 to 100 MB, and above a ring's with NVLS") {
  const Links links = load_hardware("H200").links();
  for (const auto& [mib, gb_per_s] :
       {std::pair(32, 275.8), {64, 346.5}, {1024, 463.6}, {16384, 482.3}}) {
    CAPTURE(mib);
    CHECK(bus_gb_per_s(links, {Exchange::all_reduce, 8, mib * kMiB}, 8) / gb_per_s ==
          doctest::Approx(1).scale(0).epsilon(0.15));
  }
  CHECK(bus_gb_per_s(links, {Exchange::all_reduce, 8, kMiB}, 8) < 482.3 / 5);
  CHECK(bus_gb_per_s(links, {Exchange::all_reduce, 4, 8192 * kMiB}, 4) ==
        doctest::Approx(363.3).epsilon(0.03));
  CHECK(bus_gb_per_s(links, {Exchange::all_gather, 8, 16384 * kMiB}, 8) ==
        doctest::Approx(361.4).epsilon(0.03));
}

TEST_CASE("a ring's latency grows with its ranks, and all-reduce escapes it on a tree") {
  const Links links = load_hardware("bench/clusters/hf-h100.json").links();
  const auto rate = [&](Exchange exchange, int ranks) {
    return bus_gb_per_s(links, {exchange, ranks, 1024 * kMiB}, 8);
  };
  CHECK(rate(Exchange::all_gather, 128) == doctest::Approx(124).epsilon(0.15));
  CHECK(rate(Exchange::all_gather, 512) == doctest::Approx(44).epsilon(0.15));
  CHECK(rate(Exchange::all_reduce, 512) == doctest::Approx(176).epsilon(0.15));
  // A small message takes the low-latency protocol.
  CHECK(links.transfer_ms({Exchange::all_gather, 16, 1e3}, 8) < 15 * 0.038 / 3);
}

TEST_CASE("ranks share their node's adapters and its PCIe only as far as they are there") {
  const Hardware hardware = load_hardware("A40");
  const auto rate = [&](int ranks_per_node, int on_node) {
    return bus_gb_per_s(hardware.links(ranks_per_node), {Exchange::all_gather, 2, 1e11}, on_node);
  };
  CHECK(rate(2, 2) == doctest::Approx(20).epsilon(0.01));
  CHECK(rate(8, 2) == doctest::Approx(8).epsilon(0.01));
  CHECK(rate(1, 1) == doctest::Approx(11.25).epsilon(0.01));
  CHECK(rate(8, 1) == doctest::Approx(11.25 / 4).epsilon(0.01));
}

TEST_CASE("the network's bandwidth falls with each doubling of the nodes") {
  const Links links = load_hardware("H100").links();
  CHECK(links.network(Exchange::all_to_all, 4).gb_per_s == 45);
  CHECK(links.network(Exchange::all_to_all, 16).gb_per_s == doctest::Approx(45 * 0.95 * 0.95));
}

TEST_CASE("more bytes never take less time, and one rank takes none") {
  for (const std::string& name : built_in_hardware_names()) {
    const Links links = load_hardware(name).links();
    for (int i = 0; i < kExchanges; ++i) {
      const auto exchange = static_cast<Exchange>(i);
      if (exchange != Exchange::message) CHECK(links.transfer_ms({exchange, 1, 1e9}, 1) == 0);
      for (const auto& [ranks, on_node] : {std::pair(2, 1), {4, 4}, {256, 4}}) {
        std::vector<double> ms;
        for (int power = 0; power < 36; ++power)
          ms.push_back(links.transfer_ms({exchange, ranks, std::exp2(power)}, on_node));
        CHECK(std::ranges::is_sorted(ms));
      }
    }
  }
}

}  // namespace
}  // namespace parorch::test
