// What this machine's GPUs and libraries are.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "common/base/json.hpp"

namespace parorch::cuda {

class Telemetry;

/// BackendFactory::describe.
Json describe_devices();

/// The record's `machine`, as far as only a running rank knows it.
Json describe_libraries(const Telemetry& telemetry);

/// As nvidia-smi and CUDA_VISIBLE_DEVICES spell it.
std::string uuid_of(const cudaDeviceProp& device);

/// Throws unless the current device and this build have fp8 matmuls.
void require_fp8();

}  // namespace parorch::cuda
