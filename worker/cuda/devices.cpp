#include "worker/cuda/devices.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "worker/cuda/communicators.hpp"
#include "worker/cuda/coverage.hpp"
#include "worker/cuda/cudnn/attention.hpp"
#include "worker/cuda/matmul.hpp"
#include "worker/cuda/runtime/handles.hpp"
#include "worker/cuda/telemetry.hpp"

namespace parorch::cuda {
namespace {

constexpr int kOldestCapability = 8;

Json versions(const Telemetry& telemetry) {
  Json all = {{"cuda", cuda_version(CUDART_VERSION)},
              {"cublaslt", Matmuls::library_version()},
              {"nccl", Communicators::library_version()}};
  if (const auto version = cudnn_version()) all["cudnn"] = *version;
  if (const auto version = telemetry.driver_version()) all["driver"] = *version;
  return all;
}

/// The path of a loaded library whose file name starts with `prefix`, or null.
Json loaded_library(std::string_view prefix) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    const std::filesystem::path path = line.substr(std::min(line.find('/'), line.size()));
    if (path.filename().string().starts_with(prefix)) return path.string();
  }
  return {};
}

std::string start_up_problem(cudaError_t error) {
  constexpr int kOldestCuda = 12000;
  // A build runs on every driver of its major release.
  constexpr int kNeeded = CUDART_VERSION / 1000 * 1000;
  if (driver_cuda() < kNeeded) {
    return fmt::format(
        "the driver serves CUDA {} and this build needs {}: {}", cuda_version(driver_cuda()),
        cuda_version(kNeeded),
        driver_cuda() < kOldestCuda
            ? "ask the administrators for a newer one"
            : fmt::format("load a CUDA {} module, delete the build folder, and build again",
                          driver_cuda() / 1000));
  }
  return fmt::format("CUDA does not start: {}; see whether nvidia-smi works",
                     cudaGetErrorString(error));
}

/// Empty if this build can use the device.
std::string device_problem(const cudaDeviceProp& device) {
  if (device.major < kOldestCapability)
    return "and bf16 needs 8.0: leave it out of CUDA_VISIBLE_DEVICES";
  const int capability = 10 * device.major + device.minor;
  if (covers(PARORCH_CUDA_ARCHITECTURES, capability)) return "";
  return fmt::format("and this build is for {}: build again with -DCMAKE_CUDA_ARCHITECTURES={}",
                     PARORCH_CUDA_ARCHITECTURES, capability);
}

}  // namespace

std::string uuid_of(const cudaDeviceProp& device) {
  std::string text = "GPU";
  for (int i = 0; i < 16; ++i) {
    const bool dash = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
    text +=
        fmt::format("{}{:02x}", dash ? "-" : "", static_cast<unsigned char>(device.uuid.bytes[i]));
  }
  return text;
}

Json describe_devices() {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  Json all = {{"devices", Json::array()}, {"versions", versions(Telemetry())}};
  if (error != cudaSuccess) {
    if (error != cudaErrorNoDevice && driver_cuda() > 0) all["problem"] = start_up_problem(error);
    return all;
  }
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp device{};
    check(cudaGetDeviceProperties(&device, index), "reading a device's properties");
    const std::string capability = fmt::format("{}.{}", device.major, device.minor);
    if (const std::string problem = device_problem(device); !problem.empty()) {
      all["devices"] = Json::array();
      all["problem"] =
          fmt::format("the {} has compute capability {}, {}", device.name, capability, problem);
      break;
    }
    all["devices"].push_back({{"name", device.name},
                              {"uuid", uuid_of(device)},
                              {"memory_bytes", device.totalGlobalMem},
                              {"capability", capability}});
  }
  return all;
}

void require_fp8() {
  constexpr int kAda = 89;
  constexpr int kOldestCuda = 12040;
  const cudaDeviceProp device = device_properties();
  if (10 * device.major + device.minor < kAda) {
    throw std::runtime_error(
        fmt::format("dtype fp8 needs compute capability 8.9 (Ada, Hopper or later), and the {} has "
                    "{}.{}; use dtype bf16",
                    device.name, device.major, device.minor));
  }
  if constexpr (CUDART_VERSION < kOldestCuda)
    throw std::runtime_error("dtype fp8 needs a build with CUDA 12.4 or later; use dtype bf16");
}

Json describe_libraries(const Telemetry& telemetry) {
  return {{"versions", versions(telemetry)},
          {"nccl_library", loaded_library("libnccl.so")},
          {"nccl_network_plugin", loaded_library("libnccl-net")}};
}

}  // namespace parorch::cuda
