#include "worker/cuda/operations.hpp"

#include <algorithm>

#include "worker/cuda/devices.hpp"

namespace parorch::cuda {
namespace {

/// Null unless the first instruction is paired.
const Op* paired_with(std::span<const Instruction> instructions) {
  return instructions[0].paired && instructions.size() > 1 ? &instructions[1].op : nullptr;
}

/// Nothing unless the instructions start with a matmul.
std::optional<Fusible> fusible_in(std::span<const Instruction> instructions) {
  const auto* matmul = std::get_if<op::Matmul>(&instructions[0].op);
  if (matmul == nullptr) return std::nullopt;
  return Fusible{*matmul, paired_with(instructions)};
}

/// Queues an activation with the cast that it is paired with, if one kernel does both.
bool cast_together(std::span<const Instruction> instructions, const LaunchContext& context) {
  const auto* cast = std::get_if<op::Quantize>(paired_with(instructions));
  const auto together = [&](const auto* first) {
    return cast != nullptr && first != nullptr && launch_together(*first, *cast, context);
  };
  return together(std::get_if<op::Activate>(&instructions[0].op)) ||
         together(std::get_if<op::ActivateBackward>(&instructions[0].op));
}

}  // namespace

void* Operations::workspace(Stream stream) {
  DeviceMemory& memory = workspaces_.at(index_of(stream));
  if (!memory) memory = allocate_device(Matmuls::kWorkspaceBytes);
  return memory.get();
}

void Operations::prepare(std::span<const Instruction> instructions, const LaunchContext& context,
                         const std::function<void()>& tick) {
  if (std::ranges::any_of(instructions,
                          [](auto& each) { return std::holds_alternative<op::Quantize>(each.op); }))
    require_fp8();
  attention_.start(instructions);
  for (auto rest = instructions; !rest.empty(); rest = rest.subspan(1)) {
    if (const auto* grouped = std::get_if<op::GroupedMatmul>(&rest[0].op))
      slow_experts_ =
          slow_experts_ || (grouped->a.type == DType::bf16 && !suits_tensor_cores(*grouped));
    const std::optional<Fusible> work = fusible_in(rest);
    if (!work) continue;
    matmuls_.prepare(work->matmul, context, workspace(rest[0].stream));
    const auto apart = [&] {
      issue_alone(rest[0], context);
      if (work->then != nullptr) issue_alone(rest[1], context);
    };
    fusions_.prepare(*work, apart, context);
    tick();
  }
  attention_.finish();
}

int Operations::issue(std::span<const Instruction> instructions, const LaunchContext& context) {
  const std::optional<Fusible> work = fusible_in(instructions);
  bool both = false;
  if (const auto* grouped = std::get_if<op::GroupedMatmul>(&instructions[0].op)) {
    both = fusions_.run(*grouped, paired_with(instructions), context);
  } else if (work && fusions_.run(*work, context)) {
    both = work->then != nullptr;
  } else if (cast_together(instructions, context)) {
    both = true;
  } else {
    issue_alone(instructions[0], context);
  }
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
    check(error, "starting " + describe(instructions[0]));
  }
  return both ? 2 : 1;
}

void Operations::issue_alone(const Instruction& instruction, const LaunchContext& context) {
  std::visit(
      [&]<class Body>(const Body& op) {
        if constexpr (op::Communication<Body>) {
          communicators_.run(op, context);
        } else if constexpr (op::OnHost<Body> || std::is_same_v<Body, op::Copy>) {
          offloading_->issue(instruction.op, context);
        } else if constexpr (std::is_same_v<Body, op::Matmul>) {
          matmuls_.run(op, context, workspace(instruction.stream));
        } else if constexpr (std::is_same_v<Body, op::Zero>) {
          check(cudaMemsetAsync(context.at(op.out), 0, op.out.bytes(), context.stream),
                Body::kName);
        } else if constexpr (requires { attention_.run(op, context); }) {
          attention_.run(op, context);
        } else if constexpr (!std::is_same_v<Body, op::Join>) {
          launch(op, context);
        }
      },
      instruction.op);
}

std::vector<std::string> Operations::notes() const {
  std::vector<std::string> notes = attention_.notes();
  if (slow_experts_)
    notes.emplace_back(
        "the experts run on a slow fallback, since the model's width or an expert's width / tp is "
        "no multiple of 8");
  return notes;
}

std::int64_t Operations::workspace_bytes() const {
  const auto streams = std::ranges::count_if(workspaces_, [](auto& w) { return w != nullptr; });
  return streams * Matmuls::kWorkspaceBytes + attention_.extra_bytes();
}

}  // namespace parorch::cuda
