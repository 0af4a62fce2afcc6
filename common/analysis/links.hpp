// How long communication takes. The simulator and the stand-in for NCCL both ask here, and since
// the stand-in is loaded into users' programs, this needs no other file.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

namespace parorch {

enum class Exchange : std::uint8_t { all_reduce, all_gather, reduce_scatter, message };
inline constexpr int kExchanges = 4;
inline constexpr std::array<const char*, kExchanges> kExchangeNames = {"all-reduce", "all-gather",
                                                                       "reduce-scatter", "message"};

struct Wire {
  double latency_us = 0;  ///< Between two ranks.
  double gb_per_s = 0;    ///< What one rank sends, which nccl-tests calls the bus bandwidth.
};
using Fabric = std::array<Wire, kExchanges>;

struct Transfer {
  Exchange exchange = Exchange::message;
  int ranks = 2;
  double bytes = 0;  ///< The whole buffer.

  /// What each rank sends, on a ring.
  [[nodiscard]] double sent_bytes() const {
    if (exchange == Exchange::message) return bytes;
    return (exchange == Exchange::all_reduce ? 2 : 1) * bytes * (ranks - 1) / ranks;
  }
  /// How often the latency is paid. NCCL leaves the ring for a tree where latency matters.
  [[nodiscard]] int hops() const {
    return static_cast<int>(std::bit_width(static_cast<unsigned>(ranks - 1)));
  }
};

struct Links {
  Fabric inside_node;
  Fabric between_nodes;

  /// With `on_node` of its ranks on each node, which then use that many network adapters.
  [[nodiscard]] double transfer_ms(const Transfer& transfer, int on_node) const {
    const auto exchange = static_cast<std::size_t>(transfer.exchange);
    Wire wire = inside_node.at(exchange);
    if (on_node < transfer.ranks) {
      const Wire& network = between_nodes.at(exchange);
      const double network_gb_per_s = on_node * network.gb_per_s;
      wire = {network.latency_us,
              on_node == 1 ? network_gb_per_s : std::min(wire.gb_per_s, network_gb_per_s)};
    }
    return transfer.hops() * wire.latency_us / 1e3 + transfer.sent_bytes() / (wire.gb_per_s * 1e6);
  }
};

}  // namespace parorch
