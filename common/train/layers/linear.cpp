#include "common/train/layers/linear.hpp"

#include "common/train/layers/lora.hpp"

namespace parorch {

void Linear::emit(op::Matmul matmul, const std::optional<Op>& then) const {
  if (in_fp8()) matmul = context_.casts.convert(matmul, {role_, layer_});
  std::optional<Op> second = in_fp8() ? std::nullopt : then;
  if (!second && !matmul.gelu && matmul.out.type == context_.config.dtype)
    second = context_.store.update_beside(matmul);
  if (second) {
    context_.builder.emit_pair(matmul, *second);
  } else {
    context_.builder.emit(matmul);
  }
  if (in_fp8() && then) context_.casts.emit_after(*then, {role_, layer_});
}

Tensor Linear::forward(const Tensor& x, const Epilogue& epilogue) const {
  const Tensor weight = context_.store.weight(role_, layer_);
  const std::int64_t tokens = x.count / inputs_;
  const std::int64_t outputs = weight.count / inputs_;
  op::Matmul matmul{
      .a = x,
      .b = weight,
      .out = context_.builder.temporary(epilogue.in_fp32 ? DType::fp32 : x.type, tokens * outputs),
      .m = tokens,
      .n = outputs,
      .k = inputs_,
      .transpose_b = true};
  matmul.bias = epilogue.bias;
  matmul.addend = epilogue.residual;
  // Adapters come first, so that the large matmul hides the reading of their term.
  if (const Lora lora(context_, role_, layer_, inputs_, outputs); lora) {
    lora.forward(x, epilogue.residual, matmul.out);
    matmul.addend = matmul.out;
  }
  if (epilogue.gelu != nullptr)
    matmul.gelu = *epilogue.gelu = context_.activation(matmul.out.count);
  std::optional<op::Activate> activate = epilogue.activate;
  if (activate) activate->x = matmul.out;
  emit(matmul, activate);
  return matmul.out;
}

bool Linear::trains() const {
  return context_.store.trains(role_, layer_) ||
         context_.store.parameter(role_, layer_, Adapter::a) != nullptr;
}

Tensor Linear::input_gradient(const Tensor& grad_out, const Tensor& grad_x, const Tensor& addend,
                              const std::optional<Op>& then) const {
  op::Matmul matmul{.a = grad_out,
                    .b = context_.store.weight(role_, layer_),
                    .addend = addend,
                    .out = grad_x,
                    .m = grad_x.count / inputs_,
                    .n = inputs_,
                    .k = outputs()};
  Tensor grad_down;
  if (const Lora lora(context_, role_, layer_, inputs_, matmul.k); lora) {
    grad_down = lora.input_gradient(grad_out, addend, grad_x);
    matmul.addend = grad_x;
  }
  emit(matmul, then);
  return grad_down;
}

void Linear::weight_gradient(const Tensor& x, const Tensor& grad_out,
                             const Tensor& grad_down) const {
  if (grad_down) {
    context_.schedule([lora = Lora(context_, role_, layer_, inputs_, outputs()), x, grad_out,
                       grad_down] { lora.weight_gradients(x, grad_out, grad_down); });
  }
  if (!context_.store.trains(role_, layer_)) return;
  const op::Matmul matmul{.a = grad_out,
                          .b = x,
                          .m = outputs(),
                          .n = inputs_,
                          .k = x.count / inputs_,
                          .transpose_a = true};
  context_.schedule([*this, matmul] {
    context_.store.multiply_into_gradient(
        in_fp8() ? context_.casts.convert(matmul, {role_, layer_}) : matmul, role_, layer_,
        Adapter::none);
  });
}

Tensor ColumnParallelLinear::forward(const Tensor& x, Linear::Epilogue epilogue) const {
  const Tensor whole = context_.gather(x);
  epilogue.bias = context_.store.weight(bias_, layer_);
  return linear_.forward(whole, epilogue);
}

Tensor ColumnParallelLinear::prefetch(const Tensor& x) const {
  return linear_.trains() ? context_.gather_for_weight_gradient(x) : Tensor{};
}

Tensor ColumnParallelLinear::backward(const Tensor& prefetched, const Tensor& grad_out,
                                      const Tensor& row_sums) const {
  context_.sum_into_gradient(row_sums ? row_sums : grad_out, bias_, layer_);
  const Tensor grad_input = context_.activation(context_.tokens() * context_.model.width);
  const Tensor grad_down = linear_.input_gradient(grad_out, grad_input);
  // It starts first, and runs beside the weight gradient.
  const Tensor grad_x = context_.reduce(grad_input);
  linear_.weight_gradient(prefetched, grad_out, grad_down);
  return grad_x;
}

Tensor RowParallelLinear::forward(const Tensor& x, const Tensor& bias, const Tensor& residual,
                                  double scale) const {
  if (context_.config.tp == 1 && scale == 1) return linear_.forward(x, {bias, residual});
  const Tensor sum = context_.reduce(linear_.forward(x, {}));
  if (bias || residual || scale != 1)
    context_.builder.emit(op::Add{sum, residual, bias, sum, static_cast<float>(scale)});
  return sum;
}

std::function<void()> RowParallelLinear::backward(const Tensor& x, const Tensor& grad_out,
                                                  const Tensor& grad_x,
                                                  const std::optional<Op>& then) const {
  Tensor whole = context_.gather(grad_out);
  const Tensor grad_down = linear_.input_gradient(whole, grad_x, {}, then);
  if (context_.pending != nullptr && linear_.trains())
    whole = context_.gather_for_weight_gradient(grad_out);
  const auto weight_gradient = [this, x, whole, grad_down] {
    linear_.weight_gradient(x, whole, grad_down);
  };
  if (context_.config.tp > 1 && context_.config.overlap && context_.pending == nullptr)
    return weight_gradient;
  // Waiting would only hold its operands longer.
  weight_gradient();
  return [] {};
}

}  // namespace parorch
