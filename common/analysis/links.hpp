// How long communication takes. The simulator and the stand-in for NCCL both ask here, and since
// the stand-in is loaded into users' programs, this needs no other file.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

namespace parorch {

enum class Exchange : std::uint8_t { all_reduce, all_gather, reduce_scatter, message, all_to_all };
inline constexpr int kExchanges = 5;
inline constexpr std::array<const char*, kExchanges> kExchangeNames = {
    "all-reduce", "all-gather", "reduce-scatter", "message", "all-to-all"};

struct Wire {
  double latency_us = 0;  ///< Between two ranks.
  double gb_per_s = 0;    ///< What one rank sends, which nccl-tests calls the bus bandwidth.
};
using Fabric = std::array<Wire, kExchanges>;

struct Transfer {
  Exchange exchange = Exchange::message;
  int ranks = 2;
  double bytes = 0;  ///< The whole buffer.

  /// What each rank sends, on a ring or in an all-to-all.
  [[nodiscard]] double sent_bytes() const {
    if (exchange == Exchange::message) return bytes;
    return (exchange == Exchange::all_reduce ? 2 : 1) * bytes * (ranks - 1) / ranks;
  }
  /// How often the latency is paid. NCCL leaves the ring for a tree where latency matters.
  [[nodiscard]] int hops() const {
    if (exchange == Exchange::all_to_all) return std::min(ranks - 1, 1);
    return static_cast<int>(std::bit_width(static_cast<unsigned>(ranks - 1)));
  }
};

struct Links {
  Fabric inside_node;
  Fabric between_nodes;

  /// With `on_node` of its ranks on each node, which then use that many network adapters.
  [[nodiscard]] double transfer_ms(const Transfer& transfer, int on_node) const {
    if (transfer.exchange == Exchange::all_to_all) {
      const double part_bytes = transfer.bytes / transfer.ranks;
      return all_to_all_ms(part_bytes * (on_node - 1), part_bytes * (transfer.ranks - on_node));
    }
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

  /// Of what one rank sends to the others of its node, and at the same time to those of other
  /// nodes. A ring leaves a node once, but here every such part passes its rank's own adapter.
  [[nodiscard]] double all_to_all_ms(double inside_bytes, double between_bytes) const {
    const auto ms = [](const Fabric& fabric, double bytes) {
      const Wire& wire = fabric.at(static_cast<std::size_t>(Exchange::all_to_all));
      return bytes > 0 ? wire.latency_us / 1e3 + bytes / (wire.gb_per_s * 1e6) : 0;
    };
    return std::max(ms(inside_node, inside_bytes), ms(between_nodes, between_bytes));
  }
};

}  // namespace parorch
