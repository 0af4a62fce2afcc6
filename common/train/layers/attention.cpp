#include "common/train/layers/attention.hpp"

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

Attention::Attention(const LayerContext& context, const RotaryTables& tables, int layer)
    : context_(context),
      spec_(context.model.layer(layer).attention),
      shape_{context.config.micro_batch, context.config.seq, spec_.heads / context.config.tp,
             spec_.kv_heads / context.config.tp, spec_.head_dim},
      angles_(tables.of(spec_)),
      norm_(context, context.model.layer(layer).norm, Role::attention_norm, layer),
      qkv_(context, Role::qkv, Role::qkv_bias, layer),
      out_(context, Role::attention_out, layer, spec_.query_width()) {}

Attention::Saved Attention::activations(const Tensor& x) const {
  Builder& builder = context_.builder;
  Saved saved{norm_.forward(x)};
  saved.qkv = qkv_.forward(saved.norm.output);
  if (angles_) builder.emit(op::Rotary{angles_, saved.qkv, shape_});
  saved.attended = context_.activation(shape_.rows() * shape_.out_columns());
  saved.log_sums = builder.temporary(DType::fp32, shape_.rows() * shape_.heads);
  builder.emit(op::Attention{saved.qkv, saved.attended, saved.log_sums, shape_});
  return saved;
}

Tensor Attention::output(const Saved& saved) const {
  return out_.forward(saved.attended, norm_.branch_bias(), saved.norm.input);
}

Tensor Attention::backward(const Saved& saved, const Tensor& grad) const {
  Builder& builder = context_.builder;
  const Tensor grad_attended = context_.activation(saved.attended.count);
  out_.backward(saved.attended, grad, grad_attended);
  const Tensor grad_qkv = context_.activation(saved.qkv.count);
  const Tensor scratch = builder.temporary(DType::fp32, attention_scratch_count(shape_));
  builder.emit(op::AttentionBackward{saved.qkv, saved.attended, saved.log_sums, grad_attended,
                                     grad_qkv, scratch, shape_});
  if (angles_) builder.emit(op::Rotary{angles_, grad_qkv, shape_, true});
  return norm_.backward(saved.norm, qkv_.backward(saved.norm.output, grad_qkv), grad);
}

}  // namespace parorch
