#include "worker/cuda/telemetry.hpp"

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

namespace parorch::cuda {
namespace {

// NVML's constants, which its ABI fixes. Not every toolkit package has its header.
constexpr int kSmClock = 1;
constexpr int kMemoryClock = 2;
constexpr int kDieSensor = 0;
constexpr int kCorrected = 0;
constexpr int kUncorrected = 1;
constexpr int kSinceDriverLoad = 0;

struct ThrottleReason {
  std::uint64_t bit;
  const char* name;
  bool alarming;  ///< A healthy card reaches its power cap under matmuls.
};

constexpr std::array<ThrottleReason, 6> kThrottleReasons = {{{0x02, "clock_setting", false},
                                                             {0x04, "power_cap", false},
                                                             {0x08, "hardware_slowdown", true},
                                                             {0x20, "thermal", true},
                                                             {0x40, "hardware_thermal", true},
                                                             {0x80, "power_brake", true}}};

/// Below this share of its top clock, even a harmless reason costs enough to mention.
constexpr double kLowClockShare = 0.6;

struct ProcessInfo {
  unsigned pid;
  std::uint64_t used_bytes;
  unsigned gpu_instance, compute_instance;
};

unsigned median_of(std::vector<unsigned> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

template <class T>
Json or_null(const std::optional<T>& value, T divisor = 1) {
  return value ? Json(*value / divisor) : Json();
}

}  // namespace

template <class... Arguments>
bool Telemetry::call(const char* name, Arguments... arguments) const {
  void* function = library_ != nullptr ? dlsym(library_, name) : nullptr;
  return function != nullptr &&
         reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
}

template <class Value, class... Selectors>
std::optional<Value> Telemetry::read(const char* name, Selectors... selectors) const {
  Value value{};
  if (device_ == nullptr || !call(name, device_, selectors..., &value)) return std::nullopt;
  return value;
}

Telemetry::Telemetry() : library_(dlopen("libnvidia-ml.so.1", RTLD_NOW)) {
  int device = 0;
  std::array<char, 32> bus{};
  if (call("nvmlInit_v2") && cudaGetDevice(&device) == cudaSuccess &&
      cudaDeviceGetPCIBusId(bus.data(), bus.size(), device) == cudaSuccess) {
    call("nvmlDeviceGetHandleByPciBusId_v2", bus.data(), &device_);
  }
}

void Telemetry::sample() {
  const auto now = std::chrono::steady_clock::now();
  if (now - last_sample_ < std::chrono::milliseconds(100)) return;
  last_sample_ = now;
  if (const auto clock = read("nvmlDeviceGetClockInfo", kSmClock)) clocks_mhz_.push_back(*clock);
  peak_power_mw_ = std::max(peak_power_mw_, read("nvmlDeviceGetPowerUsage").value_or(0));
  peak_temperature_c_ =
      std::max(peak_temperature_c_, read("nvmlDeviceGetTemperature", kDieSensor).value_or(0));
  throttle_reasons_ |= read<std::uint64_t>("nvmlDeviceGetCurrentClocksThrottleReasons").value_or(0);
}

Json Telemetry::figures() const {
  if (clocks_mhz_.empty()) return {};
  Json reasons = Json::array();
  for (const ThrottleReason& reason : kThrottleReasons) {
    if ((throttle_reasons_ & reason.bit) != 0) reasons.push_back(reason.name);
  }
  const auto ecc_errors = [&](int kind) {
    return or_null(read<std::uint64_t>("nvmlDeviceGetTotalEccErrors", kind, kSinceDriverLoad));
  };
  return {{"sm_clock_mhz", median_of(clocks_mhz_)},
          {"sm_clock_min_mhz", std::ranges::min(clocks_mhz_)},
          {"sm_clock_limit_mhz", or_null(read("nvmlDeviceGetMaxClockInfo", kSmClock))},
          {"memory_clock_mhz", or_null(read("nvmlDeviceGetClockInfo", kMemoryClock))},
          {"power_w", peak_power_mw_ > 0 ? Json(peak_power_mw_ / 1000) : Json()},
          {"power_cap_w", or_null(read("nvmlDeviceGetEnforcedPowerLimit"), 1000U)},
          {"temperature_c", peak_temperature_c_ > 0 ? Json(peak_temperature_c_) : Json()},
          {"throttle_reasons", reasons},
          {"ecc_corrected", ecc_errors(kCorrected)},
          {"ecc_uncorrected", ecc_errors(kUncorrected)},
          {"pcie_generation", or_null(read("nvmlDeviceGetCurrPcieLinkGeneration"))},
          {"pcie_width", or_null(read("nvmlDeviceGetCurrPcieLinkWidth"))},
          {"pcie_width_limit", or_null(read("nvmlDeviceGetMaxPcieLinkWidth"))}};
}

std::vector<std::string> Telemetry::warnings() const {
  std::vector<std::string> warnings;
  if (clocks_mhz_.empty()) return warnings;
  const unsigned clock = median_of(clocks_mhz_);
  const unsigned top = read("nvmlDeviceGetMaxClockInfo", kSmClock).value_or(0);
  for (const ThrottleReason& reason : kThrottleReasons) {
    if ((throttle_reasons_ & reason.bit) == 0) continue;
    if (!reason.alarming && clock >= kLowClockShare * top) continue;
    warnings.push_back(fmt::format(
        "the GPU was throttled ({}) to {} of {} MHz, so this run is slower than the card can be; "
        "see `nvidia-smi -q -d PERFORMANCE`",
        reason.name, clock, top));
    break;
  }
  const auto errors =
      read<std::uint64_t>("nvmlDeviceGetTotalEccErrors", kUncorrected, kSinceDriverLoad);
  if (errors.value_or(0) > 0) {
    warnings.push_back(fmt::format(
        "the GPU has had {} uncorrected ECC errors; report it to the administrators", *errors));
  }
  const unsigned width = read("nvmlDeviceGetCurrPcieLinkWidth").value_or(0);
  const unsigned full_width = read("nvmlDeviceGetMaxPcieLinkWidth").value_or(0);
  if (width > 0 && width < full_width) {
    warnings.push_back(fmt::format(
        "the GPU's PCIe link is x{} of x{}, which slows what crosses it; check its slot", width,
        full_width));
  }
  return warnings;
}

std::optional<std::int64_t> Telemetry::own_memory_bytes() const {
  std::array<ProcessInfo, 256> processes{};
  auto count = static_cast<unsigned>(processes.size());
  if (device_ == nullptr ||
      !call("nvmlDeviceGetComputeRunningProcesses_v3", device_, &count, processes.data())) {
    return std::nullopt;
  }
  for (unsigned i = 0; i < count; ++i) {
    // All ones stands for "not available".
    const auto bytes = static_cast<std::int64_t>(processes.at(i).used_bytes);
    if (processes.at(i).pid == static_cast<unsigned>(getpid()) && bytes > 0) return bytes;
  }
  return std::nullopt;
}

std::optional<std::string> Telemetry::driver_version() const {
  std::array<char, 80> text{};
  if (!call("nvmlSystemGetDriverVersion", text.data(), static_cast<unsigned>(text.size())))
    return std::nullopt;
  return text.data();
}

}  // namespace parorch::cuda
