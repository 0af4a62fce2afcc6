#include "common/train/layers/fp8.hpp"

#include "common/base/fp8.hpp"

namespace parorch {
namespace {

template <class Matmul>
void take_operands(Matmul& matmul, const op::Quantize& a, bool transpose_a, const op::Quantize& b,
                   bool transpose_b) {
  matmul.a = transpose_a ? a.transposed : a.out;
  matmul.b = transpose_b ? b.transposed : b.out;
  matmul.scales = {a.scale, b.scale};
}

/// What an activation or its gradient writes; absent for any other operation.
Tensor activation_result(const Op& operation) {
  if (const auto* forward = std::get_if<op::Activate>(&operation)) return forward->out;
  const auto* backward = std::get_if<op::ActivateBackward>(&operation);
  return backward != nullptr ? backward->x : Tensor{};
}

}  // namespace

const op::Quantize& Fp8Casts::cast(const Tensor& x, std::int64_t columns, LinearId site,
                                   Operand operand, const op::ExpertRows& rows) {
  const bool is_gradient = operand == Operand::gradient || operand == Operand::activation_gradient;
  const DType type = is_gradient ? DType::e5m2 : DType::e4m3;
  const bool forward_only =
      operand == Operand::weight && !keeps_weights_ && builder_.label.phase == Phase::forward;
  const auto [known, is_new] =
      casts_.try_emplace({x.buffer, x.offset, x.count, type, forward_only});
  if (!is_new) return known->second;
  Tensor& history = histories_[{site.role, site.layer, operand}];
  if (!history)
    history = builder_.persistent(MemoryKind::buffers, DType::fp32, op::Quantize::kHistory);
  const MemoryKind kind =
      operand == Operand::weight ? MemoryKind::buffers : MemoryKind::activations;
  known->second = {.x = x,
                   .out = builder_.temporary(type, x.count, kind),
                   .transposed = builder_.temporary(type, x.count, kind),
                   .scale = builder_.temporary(DType::fp32, 1, kind),
                   .history = history,
                   .columns = columns,
                   .rows = rows};
  builder_.emit(known->second);
  return known->second;
}

op::Matmul Fp8Casts::convert(op::Matmul matmul, LinearId site) {
  const op::Quantize& a = cast(matmul.a, matmul.transpose_a ? matmul.m : matmul.k, site,
                               matmul.transpose_b ? Operand::input : Operand::gradient);
  const op::Quantize& b = cast(matmul.b, matmul.transpose_b ? matmul.k : matmul.n, site,
                               matmul.transpose_a ? Operand::input : Operand::weight);
  take_operands(matmul, a, matmul.transpose_a, b, !matmul.transpose_b);
  matmul.transpose_a = false;
  matmul.transpose_b = true;
  return matmul;
}

op::GroupedMatmul Fp8Casts::convert(op::GroupedMatmul matmul, LinearId site) {
  const bool forward = matmul.pass == op::GroupedMatmul::Pass::forward;
  const bool of_weights = matmul.pass == op::GroupedMatmul::Pass::weight_gradient;
  const op::Quantize& a = cast(matmul.a, forward ? matmul.inputs : matmul.outputs, site,
                               forward ? Operand::input : Operand::gradient, matmul.rows);
  const op::Quantize& b = of_weights
                              ? cast(matmul.b, matmul.inputs, site, Operand::input, matmul.rows)
                              : cast(matmul.b, matmul.inputs, site, Operand::weight);
  take_operands(matmul, a, of_weights, b, !forward);
  return matmul;
}

void Fp8Casts::emit_after(const Op& then, LinearId site) {
  builder_.emit(then);
  if (const auto* forward = std::get_if<op::Activate>(&then);
      forward != nullptr && forward->columns % kFp8Multiple == 0)
    cast(forward->out, forward->columns, site, Operand::activated, forward->rows);
  if (const auto* backward = std::get_if<op::ActivateBackward>(&then))
    cast(backward->x, (backward->gated ? 2 : 1) * backward->columns, site,
         Operand::activation_gradient, backward->rows);
}

void Fp8Casts::finish() {
  if (casts_.empty()) return;
  std::vector<Instruction>& step = builder_.program().step;
  std::vector<bool> used_later(builder_.program().buffers.size());
  for (std::size_t i = step.size(); i-- > 0;) {
    if (auto* cast = std::get_if<op::Quantize>(&step[i].op)) {
      for (Tensor* result : {&cast->out, &cast->transposed}) {
        if (!used_later[result->buffer]) *result = {};
      }
      if (!cast->out && !cast->transposed) {
        step[i].op = op::Join{};
      } else if (!used_later[cast->x.buffer] && step[i].after.empty() &&
                 activation_result(step[i - 1].op) == cast->x && !step[i - 2].paired) {
        step[i - 1].paired = true;
      }
    }
    for_each_operand(step[i].op,
                     [&](const Tensor& tensor, bool) { used_later[tensor.buffer] = true; });
  }
}

}  // namespace parorch
