// Where the GPUs are on the PCI bus, from the driver's files, so that no driver is loaded.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "orchestrator/process/spawn.hpp"

namespace parorch {

/// The addresses of the GPUs that a process with this environment sees, in CUDA's order; empty if
/// that cannot be told. `root` holds /proc and /dev.
std::vector<std::string> gpu_buses(const Variables& env, const std::filesystem::path& root = "/");

}  // namespace parorch
