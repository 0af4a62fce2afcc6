#include "worker/cuda/runtime/handles.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/text.hpp"
#include "worker/backend/backend.hpp"

namespace parorch::cuda {

void check(cudaError_t result, std::string_view doing) {
  if (result == cudaSuccess) return;
  const std::string message = fmt::format("CUDA error while {}: {} ({})", doing,
                                          cudaGetErrorString(result), cudaGetErrorName(result));
  if (result == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  if (result == cudaErrorNoKernelImageForDevice || result == cudaErrorUnsupportedPtxVersion) {
    const cudaDeviceProp device = device_properties();
    throw std::runtime_error(fmt::format("{}; build again with -DCMAKE_CUDA_ARCHITECTURES={}{}",
                                         message, device.major, device.minor));
  }
  throw std::runtime_error(message);
}

CudaStream make_stream(int urgency) {
  int lowest = 0;
  int highest = 0;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "reading stream priorities");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking,
                                     std::max(highest, lowest - urgency)),
        "creating a stream");
  return CudaStream(stream);
}

Event make_event(bool timed) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, timed ? cudaEventDefault : cudaEventDisableTiming),
        "creating an event");
  return Event(event);
}

DeviceMemory allocate_device(std::int64_t bytes) {
  void* memory = nullptr;
  const cudaError_t result = cudaMalloc(&memory, bytes);
  if (result == cudaErrorMemoryAllocation) {
    std::size_t free = 0;
    std::size_t total = 0;
    cudaMemGetInfo(&free, &total);
    throw OutOfMemory(fmt::format("needs {}; the {} has {} free of {}", format_bytes(bytes),
                                  device_properties().name,
                                  format_bytes(static_cast<std::int64_t>(free)),
                                  format_bytes(static_cast<std::int64_t>(total))));
  }
  check(result, "allocating device memory");
  return DeviceMemory(static_cast<std::byte*>(memory));
}

PinnedMemory allocate_pinned(std::int64_t bytes) {
  void* memory = nullptr;
  check(cudaMallocHost(&memory, bytes), "allocating pinned host memory");
  return PinnedMemory(static_cast<std::byte*>(memory));
}

double elapsed_ms(const Event& start, const Event& end) {
  float ms = 0;
  check(cudaEventElapsedTime(&ms, start.get(), end.get()), "reading a timer");
  return ms;
}

cudaDeviceProp device_properties() {
  int device = 0;
  cudaDeviceProp properties{};
  check(cudaGetDevice(&device), "asking for the device");
  check(cudaGetDeviceProperties(&properties, device), "reading the device's properties");
  return properties;
}

std::string dotted_version(std::size_t number) {
  return fmt::format("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
}

std::string cuda_version(int number) {
  return fmt::format("{}.{}", number / 1000, number / 10 % 100);
}

int driver_cuda() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}

bool switched_off(const char* variable) {
  const char* setting = std::getenv(variable);
  return setting != nullptr && std::string_view(setting) == "0";
}

}  // namespace parorch::cuda
