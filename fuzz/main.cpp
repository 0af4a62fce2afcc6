// libFuzzer's entry. PARORCH_FUZZ names the target.
#include <cstdint>
#include <cstdlib>

#include "fuzz/targets.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const char* const name = std::getenv("PARORCH_FUZZ");
  parorch::fuzz::try_input(name != nullptr ? name : "",
                           {reinterpret_cast<const char*>(data), size});
  return 0;
}
