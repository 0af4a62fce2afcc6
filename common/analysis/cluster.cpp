#include "common/analysis/cluster.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/analysis/cost.hpp"
#include "common/base/error.hpp"
#include "common/base/spelling.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"

namespace parorch {
namespace {

constexpr std::array kClusterFields = {"gpu",
                                       "name",
                                       "source",
                                       "gpus_per_node",
                                       "gpu_gb",
                                       "memory_gb_per_s",
                                       "bf16_tflops",
                                       "speed",
                                       "host_gb_per_node",
                                       "intra_node",
                                       "intra_node_gb_per_s",
                                       "network",
                                       "network_gbit_per_node",
                                       "nics_per_node",
                                       "network_step_us",
                                       "full_rate_nodes",
                                       "loss_per_doubling",
                                       "all_reduce_speedup"};

/// A null stands for a figure that is not known, and leaves the GPU's own.
class ClusterFields {
 public:
  explicit ClusterFields(const Json& json) : json_(json) {
    const std::vector<std::string> known(kClusterFields.begin(), kClusterFields.end());
    for (const auto& item : json.items()) {
      if (std::ranges::count(known, item.key()) == 0) {
        throw InputError(
            fmt::format("a cluster has no field \"{}\"; the nearest is {}, and all are {}",
                        item.key(), nearest_word(item.key(), known), joined(known)));
      }
    }
  }

  template <class Reader>
  auto read(const char* name, Reader reader) const -> std::optional<decltype(reader(Json()))> {
    if (!has(name)) return std::nullopt;
    return at_place(name, [&] { return reader(json_[name]); });
  }

  [[nodiscard]] std::optional<double> number(const char* name, double least, double most) const {
    return read(name, [&](const Json& value) {
      const double number = read_number(value, 0);
      if (number < least || number > most)
        throw InputError(fmt::format("must be from {} to {}, not {}", least, most, value.dump()));
      return number;
    });
  }

  [[nodiscard]] std::optional<int> count(const char* name) const {
    return read(name,
                [](const Json& value) { return static_cast<int>(read_integer(value, 1, 1024)); });
  }

  [[nodiscard]] std::optional<std::size_t> choice(const char* name,
                                                  const std::vector<std::string>& choices) const {
    return read(name, [&](const Json& value) { return read_choice(value, choices); });
  }

  /// Puts those of `names` that are given before the source of the figures that they change.
  void credit(std::string& source, std::initializer_list<const char*> names) const {
    std::vector<std::string> given;
    for (const char* name : names) {
      if (has(name)) given.push_back(fmt::format("{} {}", name, plain_text(json_[name])));
    }
    if (!given.empty()) source = fmt::format("given {}; otherwise {}", joined(given), source);
  }

 private:
  [[nodiscard]] bool has(const char* name) const {
    return json_.contains(name) && !json_[name].is_null();
  }

  const Json& json_;
};

void set_memory_size(Hardware& hardware, const ClusterFields& fields) {
  if (const auto gb = fields.number("gpu_gb", 1, 1e4)) {
    // Data sheets count in GiB, of which the driver keeps 1%. The profile of a card of that size
    // also knows what ECC takes.
    const double bytes = 0.99 * *gb * (1 << 30);
    const double known_part = static_cast<double>(hardware.memory_bytes) / bytes;
    if (known_part < 0.92 || known_part > 1.01) hardware.memory_bytes = std::llround(bytes);
  }
  if (const auto gb = fields.number("host_gb_per_node", 1, 1e6))
    hardware.host_bytes = std::llround(*gb * 1e9 / hardware.devices_per_node);
  fields.credit(hardware.sources["memory"], {"gpu_gb"});
  fields.credit(hardware.sources["host"], {"host_gb_per_node"});
}

void set_rates(Hardware& hardware, const ClusterFields& fields) {
  const Hardware stock = hardware;
  if (const auto gb_per_s = fields.number("memory_gb_per_s", 10, 1e5)) {
    // What a probed H100 reaches of its data sheet's, where the profile has only the product.
    constexpr double kMemoryEfficiency = 0.87;
    hardware.memory_gb_per_s = *gb_per_s;
    hardware.memory_efficiency = std::min(hardware.memory_efficiency, kMemoryEfficiency);
  }
  hardware.peak_tflops = fields.number("bf16_tflops", 1, 1e5).value_or(stock.peak_tflops);
  const double speed =
      fields.number("speed", 0.05, 2).value_or(1) * (hardware.peak_tflops / stock.peak_tflops);
  hardware.bf16_tflops *= speed;
  hardware.fp32_tflops *= speed;
  // Timings would pull the new rates back to those of the card that was timed.
  const CostModel before(stock, stock.timed_dtype, 1);
  const CostModel after(hardware, stock.timed_dtype, 1);
  for (auto& [kind, timings] : hardware.timings) {
    for (Timing& timing : timings)
      timing.us *= after.nominal_ms(timing.workload) / before.nominal_ms(timing.workload);
  }
  fields.credit(hardware.sources["computation"], {"memory_gb_per_s", "bf16_tflops", "speed"});
}

void set_intra_node(Hardware& hardware, const ClusterFields& fields) {
  const auto kind = fields.choice("intra_node", {"nvlink", "pcie4", "pcie5"});
  const auto gb_per_s = fields.number("intra_node_gb_per_s", 0.1, 1e5);
  if (kind == 0 && hardware.pcie_gb_per_s > 0) {
    if (!gb_per_s) {
      throw InputError(fmt::format(
          "{} is taken to use PCIe, so intra_node nvlink needs intra_node_gb_per_s, its rate each "
          "way",
          hardware.device));
    }
    hardware.pcie_gb_per_s = 0;
    hardware.sources["inside_node"] = "as for PCIe";
  } else if (kind > 0) {
    const Hardware card = load_hardware(kind == 1 ? "A40" : "H100-PCIe");
    hardware.inside_node = card.inside_node;
    hardware.pcie_gb_per_s = card.pcie_gb_per_s;
    hardware.nccl.nvls_gb_per_s = 0;
    hardware.sources["inside_node"] = card.sources.at("inside_node");
  }
  if (gb_per_s) {
    constexpr double kRingEfficiency = 0.8;
    const double scale = kRingEfficiency * *gb_per_s / hardware.inside_node.front().gb_per_s;
    for (Wire& wire : hardware.inside_node) wire.gb_per_s *= scale;
    hardware.nccl.nvls_gb_per_s *= scale;
    hardware.pcie_gb_per_s *= scale;
  }
  fields.credit(hardware.sources["inside_node"], {"intra_node", "intra_node_gb_per_s"});
}

void set_network(Hardware& hardware, const ClusterFields& fields, int stock_gpus) {
  struct Network {
    double latency_us, step_us, efficiency;
  };
  // InfiniBand's and RoCE's are NCCL's own estimates. EFA's step is what each rank added to the
  // all-gathers that Hugging Face timed on 8 to 64 nodes of H100. TCP's are assumed.
  constexpr std::array<Network, 4> kNetworks = {
      {{10, 4, 0.9}, {10, 4, 0.9}, {10, 38, 0.9}, {30, 30, 0.6}}};
  const auto kind = fields.choice("network", {"infiniband", "roce", "efa", "tcp"});
  const Network& network = kNetworks.at(kind.value_or(0));
  const int gpus = hardware.devices_per_node;
  const int stock_nics = hardware.nics_per_node > 0 ? hardware.nics_per_node : stock_gpus;
  const auto gbit = fields.number("network_gbit_per_node", 0.1, 1e6);
  const int nics = fields.count("nics_per_node")
                       .value_or(gbit ? gpus : std::max(1, stock_nics * gpus / stock_gpus));
  hardware.nics_per_node = nics < gpus ? nics : 0;
  NcclModel& nccl = hardware.nccl;
  if (kind && !gbit) throw InputError("network needs network_gbit_per_node, its rate each way");
  if (gbit) {
    hardware.between_nodes.fill(
        {network.latency_us, network.efficiency * *gbit / 8 / std::min(nics, gpus)});
    nccl.network_step_us = network.step_us;
    hardware.sources["between_nodes"] = "assumed";
  }
  hardware.between_nodes.front().gb_per_s *=
      fields.number("all_reduce_speedup", 0.1, 4).value_or(1);
  nccl.network_step_us = fields.number("network_step_us", 0, 1e5).value_or(nccl.network_step_us);
  nccl.full_rate_nodes = fields.number("full_rate_nodes", 1, 1e6).value_or(nccl.full_rate_nodes);
  nccl.loss_per_doubling =
      fields.number("loss_per_doubling", 0, kMostLossPerDoubling).value_or(nccl.loss_per_doubling);
  fields.credit(hardware.sources["between_nodes"],
                {"network", "network_gbit_per_node", "nics_per_node", "network_step_us",
                 "full_rate_nodes", "loss_per_doubling", "all_reduce_speedup"});
}

}  // namespace

Hardware cluster_hardware(const Json& json, const std::string& default_name) {
  const ClusterFields fields(json);
  const std::string gpu = fields.read("gpu", read_text).value_or("");
  std::optional<Hardware> known = built_in_hardware(gpu);
  if (!known) known = hardware_of_device(gpu);
  if (!known) {
    throw InputError(fmt::format(
        "gpu must be a built-in profile, not \"{}\": one of {}. For another GPU, name the nearest "
        "and give gpu_gb, memory_gb_per_s and bf16_tflops",
        gpu, joined(built_in_hardware_names())));
  }
  Hardware hardware = std::move(*known);
  hardware.name = fields.read("name", read_text).value_or(default_name);
  if (const auto source = fields.read("source", read_text)) hardware.sources["cluster"] = *source;
  const int stock_gpus = hardware.devices_per_node;
  hardware.devices_per_node = fields.count("gpus_per_node").value_or(stock_gpus);
  set_memory_size(hardware, fields);
  set_rates(hardware, fields);
  set_intra_node(hardware, fields);
  set_network(hardware, fields, stock_gpus);
  return hardware;
}

}  // namespace parorch
