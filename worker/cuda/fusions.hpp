// Decides, shape by shape, whether one of our Hopper kernels does a product together with the work
// that follows it. It does where that is timed to be faster than cuBLASLt and a second kernel.
#pragma once

#include <map>
#include <string>

#include "common/program/program.hpp"
#include "worker/cuda/kernels/launch.hpp"
#include "worker/cuda/runtime/disk_cache.hpp"
#include "worker/cuda/runtime/timer.hpp"

namespace parorch::cuda {

/// A product, and the operation paired with it if there is one.
struct Fusible {
  const op::Matmul& product;
  const Op* then = nullptr;
};

class Fusions {
 public:
  /// The kernels have not yet run on a GPU, so nothing is fused unless this variable is 1.
  static constexpr const char* kSwitch = "PARORCH_HOPPER_KERNELS";

  /// Without `tune`, it fuses whatever can be.
  explicit Fusions(bool tune);

  /// `apart` queues the same work without fusion. It may overwrite all the operands.
  void prepare(Fusible work, const Work& apart, const Site& site);

  /// Queues the work and returns true, or leaves it to the caller.
  bool run(Fusible work, const Site& site) const;

 private:
  bool enabled_;
  bool tune_;
  DiskCache cache_;
  std::map<std::string, bool> fused_;
};

}  // namespace parorch::cuda
