#include "worker/cpu/libraries.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>

#include "worker/cpu/kernels/blas.hpp"

namespace parorch::cpu {
namespace {

/// OpenBLAS knows processors by model number, and gives one that is newer than itself kernels for
/// SSE3, at a quarter of the speed. Returns the kernels that it should have chosen, or null.
const char* better_blas_core() {
#ifdef __x86_64__
  constexpr std::array kBeforeAvx2 = {"Prescott", "Core2",     "Nehalem", "Sandybridge",
                                      "Opteron",  "Barcelona", "Unknown"};
  if (std::ranges::count(kBeforeAvx2, blas_core()) == 0) return nullptr;
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) return "SkylakeX";
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return "Haswell";
#endif
  return nullptr;
}

}  // namespace

void restart_with_library_settings(char** argv) {
  bool changed = false;
  const auto set = [&](const char* name, const char* value) {
    if (value != nullptr && std::getenv(name) == nullptr) changed |= setenv(name, value, 0) == 0;
  };
  // Or it starts a thread a core in every rank, and each spins for a while.
  set("OPENBLAS_NUM_THREADS", "1");
  set("OPENBLAS_CORETYPE", better_blas_core());
  // Long enough to bridge two kernels. The default is milliseconds, taken from other ranks.
  if (std::getenv("OMP_WAIT_POLICY") == nullptr) set("GOMP_SPINCOUNT", "3000");
  std::error_code error;
  const std::filesystem::path self = std::filesystem::read_symlink("/proc/self/exe", error);
  // Should this fail, the program goes on, only slower.
  if (changed && !error) execv(self.c_str(), argv);
}

}  // namespace parorch::cpu
