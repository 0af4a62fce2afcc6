// As much of libcuda as the CUDA runtime needs to find it too old.
#include <cstdlib>
#include <string>

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int cuInit(unsigned /*flags*/) { return 0; }

extern "C" int cuDriverGetVersion(int* version) {
  const char* text = std::getenv("DRIVER_VERSION");
  *version = text == nullptr ? 0 : std::stoi(text);
  return 0;
}
// NOLINTEND(readability-identifier-naming)
