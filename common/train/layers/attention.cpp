#include "common/train/layers/attention.hpp"

namespace parorch {

Attention::Attention(const LayerContext& context, const RotaryTables& tables, int layer)
    : context_(context),
      spec_(context.model.layer(layer).attention),
      shape_{.batch = context.config.micro_batch,
             .seq = context.config.seq / context.config.cp,
             .heads = spec_.heads / context.config.tp,
             .kv_heads = std::max(1, spec_.kv_heads / context.config.tp),
             .head_dim = spec_.head_dim,
             .window = spec_.window < context.config.seq ? spec_.window : 0,
             .scale = static_cast<float>(spec_.scale),
             .soft_cap = static_cast<float>(spec_.soft_cap),
             .value_dim = spec_.value_dim},
      layer_(layer),
      branch_(context, {Role::attention_norm, Role::attention_out_bias, Role::attention_post_norm},
              layer),
      core_(context, shape_),
      replication_(context, spec_),
      query_key_(context, shape_, tables.of(spec_), layer),
      qkv_(context, Role::qkv, Role::qkv_bias, layer),
      out_(context, Role::attention_out, layer, spec_.out_width()) {
  if (spec_.latent) latent_.emplace(context, *spec_.latent, shape_, tables.of(spec_), layer);
}

Attention::Saved Attention::activations(const Tensor& x) const {
  Builder& builder = context_.builder;
  Saved saved{branch_.open(x)};
  if (latent_) {
    saved.qkv = latent_->forward(saved.branch.pre.output, saved.latent);
  } else {
    saved.qkv = replication_.forward(qkv_.forward(saved.branch.pre.output));
    saved.query_key = query_key_.forward(saved.qkv);
  }
  saved.attended = context_.activation(shape_.rows() * shape_.out_columns());
  saved.log_sums = builder.temporary(DType::fp32, shape_.rows() * shape_.heads);
  core_.forward(saved.qkv, saved.attended, saved.log_sums);
  if (const Tensor sinks = context_.store.weight(Role::sinks, layer_))
    builder.emit(op::AttentionSinks{sinks, saved.attended, saved.log_sums, core_.chunk_shape()});
  return saved;
}

Tensor Attention::output(Saved& saved, const Tensor& residual) const {
  return branch_.close(saved.branch, out_, saved.attended, residual);
}

Tensor Attention::backward(const Saved& saved, const Tensor& grad,
                           const Tensor& grad_residual) const {
  Builder& builder = context_.builder;
  const Tensor grad_attended = context_.activation(saved.attended.count);
  const auto out_weight_gradient =
      out_.backward(saved.attended, branch_.close_backward(saved.branch, grad), grad_attended);
  const Tensor input =
      latent_ ? branch_.input(saved.branch) : qkv_.prefetch(branch_.input(saved.branch));
  if (context_.store.trains(Role::sinks, layer_)) {
    const Tensor terms = builder.temporary(DType::fp32, saved.log_sums.count);
    builder.emit(op::AttentionSinksBackward{context_.store.weight(Role::sinks, layer_),
                                            saved.attended, saved.log_sums, grad_attended, terms,
                                            core_.chunk_shape()});
    context_.sum_into_gradient(terms, Role::sinks, layer_);
  }
  const Tensor grad_qkv = core_.backward(saved.qkv, saved.attended, saved.log_sums, grad_attended);
  if (!latent_) query_key_.backward(saved.query_key, grad_qkv);
  const Tensor grad_input = latent_ ? latent_->backward(input, saved.latent, grad_qkv)
                                    : qkv_.backward(input, replication_.backward(grad_qkv));
  out_weight_gradient();
  return branch_.open_backward(saved.branch, grad_input, grad_residual);
}

}  // namespace parorch
