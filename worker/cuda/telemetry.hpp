// The card's clocks, power and health during a run, from NVML. That library comes with the driver
// and is loaded at run time; without it there are no figures, and nothing fails.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/base/json.hpp"

namespace parorch::cuda {

class Telemetry {
 public:
  /// Of the current CUDA device.
  Telemetry();

  /// Call it while the device is busy. It reads at most ten times a second.
  void sample();

  /// The record's `telemetry`; null before the first sample.
  [[nodiscard]] Json figures() const;
  /// What a person should know before trusting the times.
  [[nodiscard]] std::vector<std::string> warnings() const;

  /// Nothing where process ids are hidden, as in many containers.
  [[nodiscard]] std::optional<std::int64_t> own_memory_bytes() const;
  [[nodiscard]] std::optional<std::string> driver_version() const;

 private:
  template <class... Arguments>
  bool call(const char* name, Arguments... arguments) const;
  template <class Value = unsigned, class... Selectors>
  std::optional<Value> read(const char* name, Selectors... selectors) const;

  void* library_ = nullptr;
  void* device_ = nullptr;
  std::chrono::steady_clock::time_point last_sample_;
  std::vector<unsigned> clocks_mhz_;
  unsigned peak_power_mw_ = 0;
  unsigned peak_temperature_c_ = 0;
  std::uint64_t throttle_reasons_ = 0;
};

}  // namespace parorch::cuda
