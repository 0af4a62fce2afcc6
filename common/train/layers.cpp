#include "common/train/layers.hpp"

namespace parorch {
namespace {

/// About one for each multiprocessor of a GPU; more would cost more traffic than they hide.
constexpr std::int64_t kNormParts = 128;

}  // namespace

std::int64_t Layers::residual_count() const {
  return rows() * model.width / (config.sequence_parallel ? config.tp : 1);
}

Tensor Layers::activation(std::int64_t count) const {
  return builder.temporary(config.dtype, count);
}

Tensor Layers::gather(const Tensor& x) const {
  if (!config.sequence_parallel) return x;
  const Tensor whole = activation(x.count * config.tp);
  builder.emit(op::AllGather{Group::tensor, x, whole});
  return whole;
}

Tensor Layers::reduce(const Tensor& x) const {
  if (!config.sequence_parallel) {
    if (config.tp > 1) builder.emit(op::AllReduce{Group::tensor, x});
    return x;
  }
  const Tensor part = activation(x.count / config.tp);
  builder.emit(op::ReduceScatter{Group::tensor, x, part});
  return part;
}

Normed Layers::norm(const Tensor& x, Role role, int layer) const {
  const Tensor vectors = store.weight(role, layer);
  const std::int64_t width = model.width;
  const Normed saved{x, builder.temporary(DType::fp32, 2 * x.count / width), activation(x.count)};
  builder.emit(op::Norm{.x = x,
                        .weight = vectors.slice(0, width),
                        .bias = vectors.count > width ? vectors.slice(width, width) : Tensor{},
                        .out = saved.output,
                        .stats = saved.stats,
                        .eps = static_cast<float>(model.norm_eps)});
  return saved;
}

Tensor Layers::norm_backward(const Normed& saved, const Tensor& grad_out,
                             const Tensor& grad_residual, Role role, int layer) const {
  const Tensor vectors = store.weight(role, layer);
  const std::int64_t parts = std::min(kNormParts, ceil_div(rows(), 8));
  const op::NormBackward backward{.grad_out = grad_out,
                                  .x = saved.input,
                                  .weight = vectors.slice(0, model.width),
                                  .stats = saved.stats,
                                  .grad_residual = grad_residual,
                                  .grad_x = activation(saved.input.count),
                                  .partial = builder.temporary(DType::fp32, parts * vectors.count),
                                  .sums = static_cast<int>(vectors.count / model.width),
                                  .rms = model.family == Family::llama};
  builder.emit(backward);
  sum_into(backward.partial, role, layer);
  return backward.grad_x;
}

op::Matmul Layers::linear(const Tensor& x, const Tensor& weight, std::int64_t inputs) const {
  const std::int64_t tokens = x.count / inputs;
  const std::int64_t outputs = weight.count / inputs;
  return {.a = x,
          .b = weight,
          .out = activation(tokens * outputs),
          .m = tokens,
          .n = outputs,
          .k = inputs,
          .transpose_b = true};
}

std::int64_t Layers::inputs_of(Role role) const {
  if (role == Role::attention_out) return std::int64_t{model.heads} / config.tp * model.head_dim;
  return role == Role::mlp_out ? model.mlp_width / config.tp : model.width;
}

void Layers::linear_backward(const Tensor& x, const Tensor& grad_out, const Tensor& grad_x,
                             Role role, int layer, const std::optional<Op>& then) const {
  const Tensor weight = store.weight(role, layer);
  const std::int64_t inputs = inputs_of(role);
  const std::int64_t tokens = x.count / inputs;
  const std::int64_t outputs = weight.count / inputs;
  const op::Matmul input_gradient{
      .a = grad_out, .b = weight, .out = grad_x, .m = tokens, .n = inputs, .k = outputs};
  if (then) {
    builder.emit_pair(input_gradient, *then);
  } else {
    builder.emit(input_gradient);
  }
  store.multiply_into_gradient(
      {.a = grad_out, .b = x, .m = outputs, .n = inputs, .k = tokens, .transpose_a = true}, role,
      layer);
}

void Layers::sum_into(const Tensor& x, Role role, int layer) const {
  const Gradient gradient = store.gradient(role, layer);
  builder.emit(op::ColumnSum{x, gradient.tensor, gradient.accumulate}, Stream::gradient);
}

}  // namespace parorch
