// Owners of the CUDA runtime's handles, and its errors as exceptions.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace parorch::cuda {

/// Throws OutOfMemory, or std::runtime_error for any other failure.
void check(cudaError_t result, std::string_view doing);

template <auto Destroy>
struct Destroyer {
  void operator()(auto* handle) const { Destroy(handle); }
};

/// Owns a handle of a C library.
template <class Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

using CudaStream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using DeviceMemory = Owned<std::byte*, cudaFree>;
using PinnedMemory = Owned<std::byte*, cudaFreeHost>;

/// `urgency` counts up from 0, the device's lowest priority.
CudaStream make_stream(int urgency = 0);
Event make_event(bool timed = false);
DeviceMemory allocate_device(std::int64_t bytes);
PinnedMemory allocate_pinned(std::int64_t bytes);

double elapsed_ms(const Event& start, const Event& end);

/// Of the current device.
cudaDeviceProp device_properties();

/// "2.28.9" for 22809, as NCCL, cuBLASLt and cuDNN number their releases.
std::string dotted_version(std::size_t number);

/// "12.9" for 12090.
std::string cuda_version(int number);

/// The newest CUDA that the driver serves; 0 without a driver.
int driver_cuda();

/// Whether the environment variable is 0.
bool switched_off(const char* variable);

}  // namespace parorch::cuda
