// Lists the visible GPUs as the CUDA worker's --describe does, for a parorch without that worker.
// It needs only the driver, whose few calls it declares itself, so that it builds without CUDA.
#include <dlfcn.h>

#include <array>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "common/base/json.hpp"

namespace {

template <class... Arguments>
void call(void* driver, const std::string& name, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name.c_str()));
  if (function == nullptr) throw std::runtime_error("the driver has no " + name);
  if (const int error = function(arguments...); error != 0)
    throw std::runtime_error(name + " gave CUDA error " + std::to_string(error));
}

parorch::Json visible_devices() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  if (driver == nullptr) throw std::runtime_error(dlerror());
  call(driver, "cuInit", 0U);
  int count = 0;
  call(driver, "cuDeviceGetCount", &count);
  parorch::Json devices = parorch::Json::array();
  for (int index = 0; index < count; ++index) {
    int device = 0;
    std::array<char, 256> name{};
    std::size_t memory_bytes = 0;
    call(driver, "cuDeviceGet", &device, index);
    call(driver, "cuDeviceGetName", name.data(), static_cast<int>(name.size()), device);
    call(driver, "cuDeviceTotalMem_v2", &memory_bytes, device);
    devices.push_back({{"name", name.data()}, {"memory_bytes", memory_bytes}});
  }
  return devices;
}

}  // namespace

int main() {
  try {
    std::puts(parorch::Json{{"devices", visible_devices()}}.dump().c_str());
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
