// How long communication takes; docs/hardware.md has the model and its errors. The simulator and
// the stand-in for NCCL both ask here, and since the stand-in is loaded into users' programs, this
// needs no other file.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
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

constexpr int tree_depth(int leaves) {
  return static_cast<int>(std::bit_width(static_cast<unsigned>(leaves - 1)));
}

constexpr int nodes_of(int ranks, int on_node) {
  return on_node < 1 ? ranks : (ranks + on_node - 1) / on_node;
}

struct Transfer {
  Exchange exchange = Exchange::message;
  int ranks = 2;
  double bytes = 0;  ///< The whole buffer.

  /// What each rank sends, on a ring or in an all-to-all.
  [[nodiscard]] double sent_bytes() const {
    if (exchange == Exchange::message) return bytes;
    return bytes * ring_steps() / ranks;
  }
  [[nodiscard]] int ring_steps() const {
    return (exchange == Exchange::all_reduce ? 2 : 1) * (ranks - 1);
  }
  /// How often a wire's latency is paid.
  [[nodiscard]] int hops() const {
    return exchange == Exchange::all_to_all ? std::min(ranks - 1, 1) : tree_depth(ranks);
  }
};

/// What NCCL makes of the wires. With all at 0, a transfer is its latency plus a ring's traffic.
struct NcclModel {
  /// NCCL pipelines a transfer in chunks that grow with it, so filling the pipeline costs the
  /// geometric mean of this and the time on the wire. A transfer this long has half the bandwidth.
  double ramp_us = 0;
  double nvls_gb_per_s = 0;      ///< Of an all-reduce's buffer that the NVSwitch sums.
  double network_step_us = 0;    ///< Each step of a ring or a tree that spans nodes.
  double full_rate_nodes = 0;    ///< So many nodes have the network's whole bandwidth,
  double loss_per_doubling = 0;  ///< and each doubling beyond them loses this part of it.
};

/// The bandwidths are a rank's share while all ranks of its node communicate, as sibling groups do.
struct Links {
  Fabric inside_node;
  Fabric between_nodes;
  NcclModel nccl;

  /// With `on_node` of its ranks on each node. NCCL takes the fastest algorithm and protocol.
  [[nodiscard]] double transfer_ms(const Transfer& transfer, int on_node) const {
    const int nodes = nodes_of(transfer.ranks, on_node);
    if (transfer.exchange == Exchange::all_to_all) {
      const double part_bytes = transfer.bytes / transfer.ranks;
      return all_to_all_ms(part_bytes * (on_node - 1), part_bytes * (transfer.ranks - on_node),
                           nodes);
    }
    return (nodes > 1 ? between_nodes_us(transfer, on_node, nodes) : inside_node_us(transfer)) /
           1e3;
  }

  /// Of what one rank sends to the others of its node, and at the same time to those of other
  /// nodes. A ring leaves a node once, but here every such part passes its rank's own adapter.
  [[nodiscard]] double all_to_all_ms(double inside_bytes, double between_bytes, int nodes) const {
    const auto us = [&](const Wire& wire, double step_us, double bytes) {
      return bytes > 0 ? wire.latency_us + step_us + moving_us(bytes, wire.gb_per_s) : 0;
    };
    return std::max(us(inside(Exchange::all_to_all), 0, inside_bytes),
                    us(network(Exchange::all_to_all, nodes), nccl.network_step_us, between_bytes)) /
           1e3;
  }

  [[nodiscard]] Wire inside(Exchange exchange) const {
    return inside_node.at(static_cast<std::size_t>(exchange));
  }

  /// One rank's, in a group on so many nodes.
  [[nodiscard]] Wire network(Exchange exchange, int nodes) const {
    Wire wire = between_nodes.at(static_cast<std::size_t>(exchange));
    if (const double full = std::max(nccl.full_rate_nodes, 1.0); nodes > full)
      wire.gb_per_s *= std::pow(1 - nccl.loss_per_doubling, std::log2(nodes / full));
    return wire;
  }

 private:
  [[nodiscard]] double moving_us(double bytes, double gb_per_s) const {
    const double us = bytes / (gb_per_s * 1e3);
    return us + std::sqrt(nccl.ramp_us * us);
  }

  [[nodiscard]] double inside_node_us(const Transfer& transfer) const {
    constexpr int kFewestNvlsRanks = 5;  // NCCL keeps the ring below.
    const Wire wire = inside(transfer.exchange);
    double us = moving_us(transfer.sent_bytes(), wire.gb_per_s);
    if (transfer.exchange == Exchange::all_reduce && nccl.nvls_gb_per_s > 0 &&
        transfer.ranks >= kFewestNvlsRanks) {
      us = std::min(us, moving_us(transfer.bytes, nccl.nvls_gb_per_s));
    }
    return transfer.hops() * wire.latency_us + us;
  }

  [[nodiscard]] double between_nodes_us(const Transfer& transfer, int on_node, int nodes) const {
    // From NCCL's tuning tables: its low-latency protocol (LL) takes 2.7 us for a step in place of
    // 14, but half of what it sends is flags, and the host's polling limits its rate.
    constexpr double kLowLatencyStep = 2.7 / 14;
    constexpr double kLowLatencyGbPerS = 35;
    constexpr double kTreeEfficiency = 0.92;
    const Wire wire = network(transfer.exchange, nodes);
    const double network_gb_per_s = on_node * wire.gb_per_s;
    const double inside_gb_per_s = inside(transfer.exchange).gb_per_s;
    const auto limited = [&](double outer, double inner) {
      return on_node == 1 ? outer : std::min(outer, inner);
    };
    const auto algorithm_us = [&](int steps, double bytes, double gb_per_s) {
      const double steps_us = steps * nccl.network_step_us;
      return std::min(
          steps_us + moving_us(bytes, gb_per_s),
          kLowLatencyStep * steps_us + moving_us(bytes, std::min(gb_per_s / 2, kLowLatencyGbPerS)));
    };
    double us = algorithm_us(transfer.ring_steps(), transfer.sent_bytes(),
                             limited(network_gb_per_s, inside_gb_per_s));
    if (transfer.exchange == Exchange::all_reduce) {
      // Inside a node the tree is a chain, which was measured at half a ring's rate.
      const double gb_per_s = limited(kTreeEfficiency * network_gb_per_s, inside_gb_per_s / 2);
      us = std::min(us, algorithm_us(2 * tree_depth(nodes), 2 * transfer.bytes, gb_per_s));
    }
    return transfer.hops() * wire.latency_us + us;
  }
};

}  // namespace parorch
