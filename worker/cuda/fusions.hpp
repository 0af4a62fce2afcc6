// Decides, shape by shape, whether one of our Hopper kernels does a matmul together with the work
// that follows it. It does where that is timed to be faster than cuBLASLt and a second kernel.
#pragma once

#include <map>
#include <string>

#include "common/program/program.hpp"
#include "worker/cuda/kernels/launch.hpp"
#include "worker/cuda/runtime/disk_cache.hpp"
#include "worker/cuda/runtime/timer.hpp"

namespace parorch::cuda {

/// A matmul, and the operation paired with it if there is one.
struct Fusible {
  const op::Matmul& matmul;
  const Op* then = nullptr;
};

class Fusions {
 public:
  /// Nothing is fused if this variable is 0.
  static constexpr const char* kSwitch = "PARORCH_HOPPER_KERNELS";

  /// Without `tune`, it fuses whatever can be. Without `keep_gradients`, a gradient that goes
  /// straight into its update is not stored.
  Fusions(bool tune, bool keep_gradients);

  /// `apart` queues the same work without fusion. It may overwrite all the operands.
  void prepare(Fusible work, const Work& apart, const LaunchContext& context);

  /// Queues the work and returns true, or leaves it to the caller.
  bool run(Fusible work, const LaunchContext& context) const;

  /// Queues it, on Hopper's kernel where that can be, which is always the faster. Returns whether
  /// that has also done the optional `then`.
  bool run(const op::GroupedMatmul& op, const Op* then, const LaunchContext& context) const;

 private:
  /// Empty if no kernel does this work on this device.
  [[nodiscard]] Work kernel_for(Fusible work, const LaunchContext& context) const;

  bool enabled_;
  bool tune_;
  bool keep_gradients_;
  DiskCache cache_;
  std::map<std::string, bool> fused_;
};

}  // namespace parorch::cuda
