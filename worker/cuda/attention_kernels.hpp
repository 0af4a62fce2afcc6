// Chooses a kernel for each shape of attention in a step: cuDNN's where it has one, else our own on
// the tensor cores, else our own in fp32 arithmetic.
#pragma once

#include <future>
#include <map>
#include <span>
#include <vector>

#include "common/program/program.hpp"
#include "worker/cuda/cudnn/attention.hpp"

namespace parorch::cuda {

class AttentionKernels {
 public:
  /// With 0 in this environment variable, cuDNN is not used.
  static constexpr const char* kSwitch = "PARORCH_CUDNN";

  /// cuDNN compiles on other cores between these two.
  void start(std::span<const Instruction> instructions);
  void finish();

  void run(const op::Attention& op, const LaunchContext& context) const;
  void run(const op::AttentionBackward& op, const LaunchContext& context) const;

  /// What cuDNN has been given beside the arena.
  [[nodiscard]] std::int64_t extra_bytes() const;
  /// "cudnn", "flash" or "builtin", joined by "+" where layers differ.
  [[nodiscard]] std::string names() const;
  /// Why bf16 attention is slower than it could be.
  [[nodiscard]] std::vector<std::string> notes() const;

 private:
  struct Kernel {
    std::future<std::unique_ptr<CudnnAttention>> compiling;
    std::unique_ptr<CudnnAttention> cudnn;
    bool flash = false;
    std::string note;
  };

  template <class Pass>
  void run_pass(const Pass& op, const LaunchContext& context) const;

  std::map<op::AttentionShape, Kernel> kernels_;
};

}  // namespace parorch::cuda
