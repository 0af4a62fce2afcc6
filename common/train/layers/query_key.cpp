#include "common/train/layers/query_key.hpp"

namespace parorch {

QueryKey::QueryKey(const LayerContext& context, const op::AttentionShape& shape,
                   const Tensor& angles, int layer)
    : context_(context), spec_(context.model.layer(layer)), shape_(shape), layer_(layer) {
  const bool whole_heads = angles.count == std::int64_t{shape.seq} * shape.head_dim;
  (whole_heads && spec_.attention.qk_norm == QkNorm::per_head ? fused_angles_ : own_angles_) =
      angles;
}

std::pair<Tensor, Tensor> QueryKey::own_parts(const Tensor& vectors) const {
  const AttentionSpec& attention = spec_.attention;
  if (attention.qk_norm == QkNorm::per_head) return {vectors.part(0, 2), vectors.part(1, 2)};
  const Axis tensor = context_.mesh.tensor();
  const std::int64_t first_kv_head = std::int64_t{tensor.index} * attention.kv_heads / tensor.size;
  return {vectors.slice(tensor.index * shape_.query_columns(), shape_.query_columns()),
          vectors.slice(attention.query_width() + first_kv_head * shape_.head_dim,
                        shape_.key_columns())};
}

op::QueryKeyScaling QueryKey::scaling(const Tensor& sums) const {
  const auto [query, key] = own_parts(context_.store.weight(Role::qk_norm, layer_));
  return {query,
          key,
          sums,
          static_cast<float>(spec_.norm.eps),
          spec_.norm.zero_centered ? 1.F : 0.F,
          context_.config.tp};
}

Tensor QueryKey::sums_over_ranks(const Tensor& qkv, const Tensor& input) const {
  if (spec_.attention.qk_norm != QkNorm::all_heads) return {};
  const Tensor sums = context_.builder.temporary(DType::fp32, 2 * shape_.rows());
  context_.builder.emit(op::QueryKeySums{qkv, input, sums, shape_, scaling({})});
  if (context_.config.tp > 1) context_.builder.communicate(op::AllReduce{Group::tensor, sums});
  return sums;
}

QueryKey::Saved QueryKey::forward(const Tensor& qkv) const {
  Saved saved;
  if (spec_.attention.qk_norm != QkNorm::none) {
    saved = {context_.activation(shape_.rows() * (shape_.query_columns() + shape_.key_columns())),
             sums_over_ranks(qkv, {})};
    context_.builder.emit(
        op::QueryKeyNorm{fused_angles_, qkv, saved.input, shape_, scaling(saved.sums)});
  }
  if (own_angles_) context_.builder.emit(op::Rotary{own_angles_, qkv, shape_});
  return saved;
}

void QueryKey::backward(const Saved& saved, const Tensor& grad_qkv) const {
  if (own_angles_) context_.builder.emit(op::Rotary{own_angles_, grad_qkv, shape_, true});
  if (!saved.input) return;
  context_.builder.emit(op::QueryKeyNormBackward{fused_angles_,
                                                 sums_over_ranks(grad_qkv, saved.input), grad_qkv,
                                                 saved.input, shape_, scaling(saved.sums)});
  if (context_.store.trains(Role::qk_norm, layer_))
    context_.schedule([*this, terms = saved.input] { weight_gradient(terms); });
}

void QueryKey::weight_gradient(const Tensor& terms) const {
  Builder& builder = context_.builder;
  const Tensor columns = builder.temporary(DType::fp32, terms.count / shape_.rows());
  builder.emit(op::ColumnSum{terms, columns}, Stream::gradient);
  const Gradient gradient = context_.store.gradient(Role::qk_norm, layer_);
  // Other ranks' heads get nothing from this one.
  if (!gradient.accumulate) builder.emit(op::Zero{gradient.tensor}, Stream::gradient);
  const auto [query, key] = own_parts(gradient.tensor);
  const std::int64_t queries = shape_.query_columns();
  builder.emit(op::ColumnSum{columns.slice(0, queries), query, true}, Stream::gradient);
  builder.emit(op::ColumnSum{columns.slice(queries, shape_.key_columns()), key, true},
               Stream::gradient);
}

}  // namespace parorch
