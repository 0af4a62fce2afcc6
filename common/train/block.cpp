#include "common/train/block.hpp"

#include "common/train/rotary.hpp"

namespace parorch {
namespace {

/// Room for what cuDNN asks: fp32 query gradients and row sums over whole tiles, and for grouped
/// queries each head's own key and value gradients.
std::int64_t attention_scratch_count(const op::AttentionShape& shape) {
  const std::int64_t copies = shape.heads == shape.kv_heads ? 1 : 2;
  const std::int64_t rows = std::int64_t{shape.batch} * shape.heads * round_up(shape.seq, 128);
  return rows * (copies * round_up(shape.head_dim, 32) + 4) + 1024;
}

}  // namespace

Blocks::Blocks(const Layers& layers)
    : layers_(layers),
      builder_(layers.builder),
      llama_(layers.model.family == Family::llama),
      shape_{layers.config.micro_batch, layers.config.seq, layers.model.heads / layers.config.tp,
             layers.model.kv_heads / layers.config.tp, layers.model.head_dim},
      mlp_columns_(layers.model.mlp_width / layers.config.tp) {
  if (!llama_) return;
  angles_ = builder_.persistent(MemoryKind::buffers, DType::fp32,
                                std::int64_t{shape_.seq} * shape_.head_dim);
  builder_.program().constants.push_back({angles_, rotary_angles(layers.model, shape_.seq)});
}

BlockActivations Blocks::activations(const Tensor& x, int layer) const {
  BlockActivations saved;
  attention(saved, x, layer);
  mlp(saved.mlp, leave(saved.attention, kAttention, layer), layer);
  return saved;
}

Tensor Blocks::output(const BlockActivations& saved, int layer) const {
  return leave(saved.mlp, kMlp, layer);
}

Tensor Blocks::backward(const BlockActivations& saved, const Tensor& grad, int layer) const {
  return attention_backward(saved, mlp_backward(saved.mlp, grad, layer), layer);
}

// ---- Into a branch: the norm, and the projection that is split by outputs.

op::Matmul Blocks::enter(BranchActivations& saved, const Tensor& x, Roles roles, int layer) const {
  saved.normed = layers_.norm(x, roles.norm, layer);
  op::Matmul projection =
      layers_.linear(layers_.gather(saved.normed.output), layers_.store.weight(roles.in, layer),
                     layers_.model.width);
  projection.bias = layers_.store.weight(roles.bias, layer);
  saved.projected = projection.out;
  return projection;
}

Tensor Blocks::enter_backward(const BranchActivations& saved, const Tensor& grad_projected,
                              const Tensor& grad, Roles roles, int layer) const {
  // Gathering again is what lets sequence parallelism keep only its own tokens.
  const Tensor input = layers_.gather(saved.normed.output);
  const Tensor grad_input = layers_.activation(input.count);
  layers_.linear_backward(input, grad_projected, grad_input, roles.in, layer);
  return layers_.norm_backward(saved.normed, layers_.reduce(grad_input), grad, roles.norm, layer);
}

// ---- Out of a branch: the projection that is split by inputs, its bias, and the residual.

Tensor Blocks::leave(const BranchActivations& saved, Roles roles, int layer) const {
  const Tensor residual = saved.normed.input;
  const Tensor bias = llama_ ? Tensor{} : layers_.store.weight(roles.norm, layer).part(2, 3);
  op::Matmul projection = layers_.linear(saved.mixed, layers_.store.weight(roles.out, layer),
                                         saved.mixed.count / layers_.rows());
  if (layers_.config.tp == 1) {
    projection.bias = bias;
    projection.addend = residual;
    builder_.emit(projection);
    return projection.out;
  }
  builder_.emit(projection);
  const Tensor sum = layers_.reduce(projection.out);
  builder_.emit(op::Add{sum, residual, bias, sum});
  return sum;
}

void Blocks::leave_backward(const BranchActivations& saved, const Tensor& grad,
                            const Tensor& grad_mixed, Roles roles, int layer,
                            const std::optional<Op>& then) const {
  layers_.linear_backward(saved.mixed, layers_.gather(grad), grad_mixed, roles.out, layer, then);
}

// ---- Attention

void Blocks::attention(BlockActivations& saved, const Tensor& x, int layer) const {
  BranchActivations& branch = saved.attention;
  builder_.emit(enter(branch, x, kAttention, layer));
  if (llama_) builder_.emit(op::Rotary{angles_, branch.projected, shape_});
  branch.mixed = layers_.activation(shape_.rows() * shape_.out_columns());
  saved.log_sums = builder_.temporary(DType::fp32, shape_.rows() * shape_.heads);
  builder_.emit(op::Attention{branch.projected, branch.mixed, saved.log_sums, shape_});
}

Tensor Blocks::attention_backward(const BlockActivations& saved, const Tensor& grad,
                                  int layer) const {
  const BranchActivations& branch = saved.attention;
  const Tensor grad_mixed = layers_.activation(branch.mixed.count);
  leave_backward(branch, grad, grad_mixed, kAttention, layer);
  const Tensor grad_qkv = layers_.activation(branch.projected.count);
  const Tensor scratch = builder_.temporary(DType::fp32, attention_scratch_count(shape_));
  builder_.emit(op::AttentionBackward{branch.projected, branch.mixed, saved.log_sums, grad_mixed,
                                      grad_qkv, scratch, shape_});
  if (llama_) {
    builder_.emit(op::Rotary{angles_, grad_qkv, shape_, true});
  } else {
    layers_.sum_into(grad_qkv, Role::qkv_bias, layer);
  }
  return enter_backward(branch, grad_qkv, grad, kAttention, layer);
}

// ---- MLP

void Blocks::mlp(BranchActivations& saved, const Tensor& x, int layer) const {
  op::Matmul projection = enter(saved, x, kMlp, layer);
  saved.mixed = layers_.activation(layers_.rows() * mlp_columns_);
  if (!llama_) projection.gelu = saved.mixed;
  builder_.emit(projection);
  if (llama_) builder_.emit(op::Swiglu{saved.projected, saved.mixed, mlp_columns_});
}

Tensor Blocks::mlp_backward(const BranchActivations& saved, const Tensor& grad, int layer) const {
  const Tensor grad_mixed = layers_.activation(saved.mixed.count);
  if (llama_) {
    leave_backward(saved, grad, grad_mixed, kMlp, layer);
    builder_.emit(op::SwigluBackward{grad_mixed, saved.projected, mlp_columns_});
    return enter_backward(saved, saved.projected, grad, kMlp, layer);
  }
  const Tensor partial = builder_.temporary(
      DType::fp32, ceil_div(layers_.rows(), op::GeluBackward::kRowsToASum) * mlp_columns_);
  leave_backward(saved, grad, grad_mixed, kMlp, layer,
                 op::GeluBackward{saved.projected, grad_mixed, partial, mlp_columns_});
  layers_.sum_into(partial, Role::mlp_bias, layer);
  return enter_backward(saved, grad_mixed, grad, kMlp, layer);
}

}  // namespace parorch
