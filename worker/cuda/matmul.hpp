// Matmuls on cuBLASLt. Large ones are tuned: the library's candidates are timed, with GELU
// in their epilogue and without, and the winner is kept on disk.
#pragma once

#include <memory>
#include <string>

#include "worker/cuda/kernels/launch.hpp"

namespace parorch::cuda {

/// All that the choice of an algorithm depends on, beside the device.
std::string key_of(const op::Matmul& op);

/// Before timing: zeros draw less power than real values, and would flatter some algorithms.
void fill_at_random(const op::Matmul& op, const LaunchContext& context);

class Matmuls {
 public:
  /// What NVIDIA recommends for Hopper. Each stream that runs matmuls needs its own.
  static constexpr std::int64_t kWorkspaceBytes = std::int64_t{32} << 20;

  /// Without `tune`, as on a shared GPU where times mean nothing, it takes the library's first
  /// candidate unless the cache knows better.
  explicit Matmuls(bool tune);
  ~Matmuls();
  Matmuls(const Matmuls&) = delete;
  Matmuls& operator=(const Matmuls&) = delete;

  /// Chooses the algorithm for matmuls like this one. It may overwrite all their operands.
  void prepare(const op::Matmul& op, const LaunchContext& context, void* workspace);
  void run(const op::Matmul& op, const LaunchContext& context, void* workspace);

  static std::string library_version();
  /// For DiskCache.
  static std::string tuning_scope();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace parorch::cuda
