// As much of libcuda as the CUDA runtime needs to find it too old, and as lists two A40s.
#include <cstdio>
#include <cstdlib>
#include <string>

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int cuInit(unsigned /*flags*/) { return 0; }

extern "C" int cuDriverGetVersion(int* version) {
  const char* text = std::getenv("DRIVER_VERSION");
  *version = text == nullptr ? 0 : std::stoi(text);
  return 0;
}

extern "C" int cuDeviceGetCount(int* count) {
  *count = 2;
  return 0;
}

extern "C" int cuDeviceGet(int* device, int index) {
  *device = index;
  return 0;
}

extern "C" int cuDeviceGetName(char* name, int size, int /*device*/) {
  std::snprintf(name, size, "NVIDIA A40");
  return 0;
}

extern "C" int cuDeviceTotalMem_v2(std::size_t* bytes, int /*device*/) {
  *bytes = 48'000'000'000;
  return 0;
}
// NOLINTEND(readability-identifier-naming)
