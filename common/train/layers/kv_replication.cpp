#include "common/train/layers/kv_replication.hpp"

namespace parorch {

KvReplication::KvReplication(const LayerContext& context, const AttentionSpec& spec)
    : context_(context),
      tensor_(context.mesh.tensor()),
      replicas_(tensor_.size / spec.kv_heads),
      tokens_(context.tokens()),
      queries_(spec.query_width() / tensor_.size),
      part_(spec.key_width() / tensor_.size) {}

void KvReplication::copy_head(const Tensor& parts, const Tensor& qkv, bool back) const {
  const int first_rank = tensor_.index / replicas_ * replicas_;
  // The key's parts, and then the value's.
  for (int i = 0; i < 2 * replicas_; ++i) {
    const Submatrix part{parts.part(first_rank + i % replicas_, tensor_.size), 2 * part_,
                         i / replicas_ * part_};
    const Submatrix in_head{qkv, qkv.count / tokens_, queries_ + i * part_};
    context_.builder.emit(
        copy_matrix(back ? in_head : part, back ? part : in_head, tokens_, part_));
  }
}

Tensor KvReplication::forward(const Tensor& projected) const {
  if (replicas_ <= 1) return projected;
  Builder& builder = context_.builder;
  const std::int64_t columns = queries_ + 2 * part_;
  const Tensor parts = context_.activation(tensor_.size * tokens_ * 2 * part_);
  const Tensor own = parts.part(tensor_.index, tensor_.size);
  builder.emit(copy_matrix({projected, columns, queries_}, {own, 2 * part_}, tokens_, 2 * part_));
  builder.communicate(op::AllGather{Group::tensor, own, parts});
  const Tensor qkv = context_.activation(tokens_ * (queries_ + 2 * part_ * replicas_));
  builder.emit(copy_matrix({projected, columns}, {qkv, qkv.count / tokens_}, tokens_, queries_));
  copy_head(parts, qkv, false);
  return qkv;
}

Tensor KvReplication::backward(const Tensor& grad_qkv) const {
  if (replicas_ <= 1) return grad_qkv;
  Builder& builder = context_.builder;
  const std::int64_t columns = queries_ + 2 * part_;
  const Tensor parts = context_.activation(tensor_.size * tokens_ * 2 * part_);
  const Tensor own = parts.part(tensor_.index, tensor_.size);
  builder.emit(op::Zero{parts});
  copy_head(parts, grad_qkv, true);
  builder.communicate(op::ReduceScatter{Group::tensor, parts, own});
  const Tensor grad = context_.activation(tokens_ * columns);
  builder.emit(
      copy_matrix({grad_qkv, grad_qkv.count / tokens_}, {grad, columns}, tokens_, queries_));
  builder.emit(copy_matrix({own, 2 * part_}, {grad, columns, queries_}, tokens_, 2 * part_));
  return grad;
}

}  // namespace parorch
