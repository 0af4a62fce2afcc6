#include "common/train/layers/latent_attention.hpp"

namespace parorch {

LatentProjections::LatentProjections(const LayerContext& context, const LatentSpec& spec,
                                     const op::AttentionShape& shape, const Tensor& angles,
                                     int layer)
    : context_(context),
      spec_(spec),
      shape_(shape),
      angles_(angles),
      query_down_(context, Role::query_down, layer, context.model.width),
      query_up_(context, Role::query_up, layer,
                spec.query_rank > 0 ? spec.query_rank : context.model.width),
      kv_down_(context, Role::kv_down, layer, context.model.width),
      kv_up_(context, Role::kv_up, layer, spec.kv_rank),
      query_norm_(context, {NormKind::rms_norm, spec.norm_eps}, Role::query_norm, layer,
                  spec.query_rank),
      kv_norm_(context, {NormKind::rms_norm, spec.norm_eps}, Role::kv_norm, layer, spec.kv_rank) {}

op::LatentQkv LatentProjections::layout(const Tensor& queries, const Tensor& key_values,
                                        const Tensor& latent, const Tensor& qkv) const {
  return {angles_, queries, key_values, latent, qkv, shape_, spec_.rope_dim, spec_.interleaved};
}

Tensor LatentProjections::forward(const Tensor& x, Saved& saved) const {
  const std::int64_t tokens = context_.tokens();
  const Tensor input = context_.gather(x);
  if (spec_.query_rank > 0) saved.query = query_norm_.forward(query_down_.forward(input, {}));
  const Tensor queries = query_up_.forward(spec_.query_rank > 0 ? saved.query.output : input, {});
  const Tensor latent = kv_down_.forward(input, {});
  const Tensor compressed = context_.activation(tokens * spec_.kv_rank);
  context_.builder.emit(copy_matrix({latent, latent.count / tokens}, {compressed, spec_.kv_rank},
                                    tokens, spec_.kv_rank));
  saved.key_value = kv_norm_.forward(compressed);
  const Tensor key_values = kv_up_.forward(saved.key_value.output, {});
  const Tensor qkv = context_.activation(tokens * shape_.qkv_columns());
  context_.builder.emit(layout(queries, key_values, latent, qkv));
  return qkv;
}

Tensor LatentProjections::backward(const Tensor& x, const Saved& saved,
                                   const Tensor& grad_qkv) const {
  const std::int64_t tokens = context_.tokens();
  const auto gradient = [&](std::int64_t columns) { return context_.activation(tokens * columns); };
  const std::int64_t latent_columns = spec_.kv_rank + spec_.rope_dim;
  const Tensor input = context_.gather_for_weight_gradient(x);
  op::LatentQkv grads =
      layout(gradient(shape_.query_columns()),
             gradient(std::int64_t{shape_.heads} * (shape_.head_dim - spec_.rope_dim) +
                      shape_.out_columns()),
             gradient(latent_columns), grad_qkv);
  grads.backward = true;
  context_.builder.emit(grads);
  const auto through = [&](const Linear& up, const Norm& norm, const Norm::Saved& normed,
                           const Tensor& grad) {
    const Tensor grad_normed = context_.activation(normed.output.count);
    up.backward(normed.output, grad, grad_normed);
    return norm.backward(normed, grad_normed, {});
  };
  const Tensor grad_compressed = through(kv_up_, kv_norm_, saved.key_value, grads.key_values);
  context_.builder.emit(copy_matrix({grad_compressed, spec_.kv_rank},
                                    {grads.latent, latent_columns}, tokens, spec_.kv_rank));

  const Tensor grad_input = context_.activation(input.count);
  kv_down_.backward(input, grads.latent, grad_input);
  if (spec_.query_rank > 0) {
    query_down_.add_backward(input, through(query_up_, query_norm_, saved.query, grads.queries),
                             grad_input);
  } else {
    query_up_.add_backward(input, grads.queries, grad_input);
  }
  return context_.reduce(grad_input);
}

}  // namespace parorch
