#include "worker/cuda/attention_kernels.hpp"

#include <fmt/ranges.h>

#include <set>

#include "worker/cuda/fusions.hpp"
#include "worker/cuda/hopper/attention.hpp"
#include "worker/cuda/runtime/handles.hpp"

namespace parorch::cuda {

void AttentionKernels::start(std::span<const Instruction> instructions) {
  int device = 0;
  check(cudaGetDevice(&device), "preparing attention");
  for (const Instruction& instruction : instructions) {
    const auto* op = std::get_if<op::AttentionBackward>(&instruction.op);
    if (op == nullptr || kernels_.contains(op->shape)) continue;
    Kernel& kernel = kernels_[op->shape];
    if (op->qkv.type != DType::bf16) continue;
    kernel.flash = (op->shape.head_dim | op->shape.value_dim) % kFlashHeadMultiple == 0;
    if (!kernel.flash) {
      kernel.note = fmt::format(
          "attention runs on a slow fallback, since the heads' size is no multiple of {}",
          kFlashHeadMultiple);
    } else if (op->shape.soft_cap == 0 && !op->records.positions && !switched_off(kSwitch)) {
      kernel.compiling = std::async(std::launch::async, [op, device] {
        check(cudaSetDevice(device), "preparing attention");
        return make_cudnn_attention(op->shape, op->scratch.bytes());
      });
    }
  }
}

void AttentionKernels::finish() {
  for (auto& [shape, kernel] : kernels_) {
    try {
      if (kernel.compiling.valid()) kernel.cudnn = kernel.compiling.get();
    } catch (const CudnnUnavailable& error) {
      kernel.note =
          fmt::format("attention runs on parorch's own fused kernel, not cuDNN: {}", error.what());
    }
  }
  for (auto& [shape, kernel] : kernels_) {
    if (kernel.cudnn) kernel.cudnn->allocate();
  }
}

template <class Pass>
void AttentionKernels::run_pass(const Pass& op, const LaunchContext& context) const {
  const Kernel& kernel = kernels_.at(op.shape);
  if (kernel.cudnn) {
    kernel.cudnn->run(op, context);
  } else if (kernel.flash) {
    launch_flash(op, context);
  } else {
    launch(op, context);
  }
}

void AttentionKernels::run(const op::Attention& op, const LaunchContext& context) const {
  run_pass(op, context);
}

void AttentionKernels::run(const op::AttentionBackward& op, const LaunchContext& context) const {
  if (hopper::supports(op) && !switched_off(Fusions::kSwitch)) return hopper::launch(op, context);
  run_pass(op, context);
}

std::int64_t AttentionKernels::extra_bytes() const {
  std::int64_t bytes = 0;
  for (const auto& [shape, kernel] : kernels_)
    bytes += kernel.cudnn ? kernel.cudnn->extra_bytes() : 0;
  return bytes;
}

std::string AttentionKernels::names() const {
  std::set<std::string_view> names;
  for (const auto& [shape, kernel] : kernels_)
    names.insert(kernel.cudnn ? "cudnn" : kernel.flash ? "flash" : "builtin");
  return names.empty() ? "builtin" : fmt::format("{}", fmt::join(names, "+"));
}

std::vector<std::string> AttentionKernels::notes() const {
  std::set<std::string> notes;
  for (const auto& [shape, kernel] : kernels_) notes.insert(kernel.note);
  notes.erase("");
  return {notes.begin(), notes.end()};
}

}  // namespace parorch::cuda
