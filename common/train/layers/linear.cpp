#include "common/train/layers/linear.hpp"

#include "common/train/layers/lora.hpp"

namespace parorch {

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
  context_.builder.emit(matmul);
  return matmul.out;
}

bool Linear::needs_input() const {
  return context_.store.trains(role_, layer_) ||
         context_.store.parameter(role_, layer_, Adapter::a) != nullptr;
}

void Linear::backward(const Tensor& x, const Tensor& grad_out, const Tensor& grad_x,
                      const std::optional<Op>& then) const {
  gradients(x, grad_out, grad_x, {}, then);
}

void Linear::add_backward(const Tensor& x, const Tensor& grad_out, const Tensor& grad_x) const {
  gradients(x, grad_out, grad_x, grad_x, {});
}

void Linear::gradients(const Tensor& x, const Tensor& grad_out, const Tensor& grad_x,
                       const Tensor& addend, const std::optional<Op>& then) const {
  const Tensor weight = context_.store.weight(role_, layer_);
  const std::int64_t tokens = grad_x.count / inputs_;
  const std::int64_t outputs = weight.count / inputs_;
  op::Matmul input_gradient{.a = grad_out,
                            .b = weight,
                            .addend = addend,
                            .out = grad_x,
                            .m = tokens,
                            .n = inputs_,
                            .k = outputs};
  if (const Lora lora(context_, role_, layer_, inputs_, outputs); lora) {
    lora.backward(x, grad_out, addend, grad_x);
    input_gradient.addend = grad_x;
  }
  if (then) {
    context_.builder.emit_pair(input_gradient, *then);
  } else {
    context_.builder.emit(input_gradient);
  }
  if (!context_.store.trains(role_, layer_)) return;
  context_.schedule(
      {{.a = grad_out, .b = x, .m = outputs, .n = inputs_, .k = tokens, .transpose_a = true},
       role_,
       layer_});
}

Tensor ColumnParallelLinear::forward(const Tensor& x, Tensor* gelu) const {
  return linear_.forward(context_.gather(x),
                         {.bias = context_.store.weight(bias_, layer_), .gelu = gelu});
}

Tensor ColumnParallelLinear::backward(const Tensor& x, const Tensor& grad_out,
                                      const Tensor& row_sums) const {
  context_.sum_into_gradient(row_sums ? row_sums : grad_out, bias_, layer_);
  // Gathering again is what lets sequence parallelism keep only its own tokens.
  const Tensor input = linear_.needs_input() ? context_.gather(x) : Tensor{};
  const Tensor grad_input = context_.activation(context_.tokens() * context_.model.width);
  linear_.backward(input, grad_out, grad_input);
  return context_.reduce(grad_input);
}

Tensor RowParallelLinear::forward(const Tensor& x, const Tensor& bias, const Tensor& residual,
                                  double scale) const {
  if (context_.config.tp == 1 && scale == 1) return linear_.forward(x, {bias, residual});
  const Tensor sum = context_.reduce(linear_.forward(x, {}));
  if (bias || residual || scale != 1)
    context_.builder.emit(op::Add{sum, residual, bias, sum, static_cast<float>(scale)});
  return sum;
}

void RowParallelLinear::backward(const Tensor& x, const Tensor& grad_out, const Tensor& grad_x,
                                 const std::optional<Op>& then) const {
  linear_.backward(x, context_.gather(grad_out), grad_x, then);
}

}  // namespace parorch
