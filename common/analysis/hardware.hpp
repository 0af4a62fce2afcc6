// A hardware profile: what the cost model knows of a machine. docs/hardware.md describes its JSON.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/analysis/links.hpp"
#include "common/base/json.hpp"
#include "common/base/numbers.hpp"

namespace parorch {

/// The size of one computation.
struct Workload {
  std::array<std::int64_t, 3> shape{1, 1, 1};  ///< Computations of near shapes run at like rates.
  double flops = 0;
  double bytes = 0;  ///< The traffic that does not hide behind the arithmetic.
};

struct Timing {
  Workload workload;
  double us = 0;
};

struct Hardware {
  std::string name;
  std::string device;  ///< Words of the name that the driver gives the device.
  bool gpu = true;
  int threads = 1;  ///< Of a rank on the CPU.
  int devices_per_node = 1;
  std::int64_t memory_bytes = 0;
  std::int64_t library_bytes = 0;       ///< What a rank takes beside its arena,
  std::int64_t communicator_bytes = 0;  ///< and again for each of its groups.
  double bf16_tflops = 0;
  double fp32_tflops = 0;
  double matrix_efficiency = 1;
  double peak_tflops = 0;  ///< The data sheet's dense bf16 rate, for MFU; else `bf16_tflops`.
  double fp8_speedup = 0;  ///< The data sheet's fp8 rate over that; 0 without fp8.
  double memory_gb_per_s = 0;
  double memory_efficiency = 1;
  double launch_us = 0;        ///< The time of a computation of no size.
  double overlap_gain_us = 0;  ///< What a computation saves by running beside another.
  double contention = 0;       ///< The part of a communication's time that computation loses.
  // One device's share of its host. Profiles from before offload have these defaults.
  std::int64_t host_bytes = 128'000'000'000;
  double host_gb_per_s = 40;  ///< What the host's AdamW reads plus what it writes.
  double link_gb_per_s = 19;  ///< Each way, between the device and pinned memory.
  // What a rank reaches with the host's PCIe, or a network adapter, to itself.
  Fabric inside_node;
  Fabric between_nodes;
  double pcie_gb_per_s = 0;  ///< What the host passes among all its GPUs; 0 with NVLink.
  int nics_per_node = 0;     ///< 0 where each GPU has its own.
  NcclModel nccl;
  DType timed_dtype = DType::bf16;
  std::map<std::string, std::vector<Timing>, std::less<>> timings;  ///< By kind of computation.
  std::map<std::string, std::string> sources;  ///< Where each group of figures is from.

  /// While so many ranks of each node communicate at once; by default all its devices.
  [[nodiscard]] Links links(int ranks_per_node) const;
  [[nodiscard]] Links links() const { return links(devices_per_node); }

  /// Sets `peak_tflops` and `fp8_speedup` by the device's name.
  void take_data_sheet();
};

inline constexpr double kMostLossPerDoubling = 0.9;

std::vector<std::string> built_in_hardware_names();

/// Whatever its letter case, hyphens and spaces, and with or without "RTX".
std::optional<Hardware> built_in_hardware(const std::string& name);

/// A built-in profile, or a file with a profile or a cluster's plain fields. Throws InputError.
Hardware load_hardware(const std::string& name_or_path);

/// The contents of `file`. Throws InputError.
Hardware hardware_from(const Json& json, const std::string& file);

/// The built-in profile of the GPU that the driver calls `device`, if there is one.
std::optional<Hardware> hardware_of_device(const std::string& device);

/// The profile's file.
std::string hardware_text(const Hardware& hardware);

}  // namespace parorch
