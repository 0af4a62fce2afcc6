#include "common/train/layers/context.hpp"

namespace parorch {

std::int64_t LayerContext::residual_count() const {
  return tokens() * model.width / (config.sequence_parallel ? config.tp : 1);
}

Tensor LayerContext::activation(std::int64_t count) const {
  return builder.temporary(config.dtype, count);
}

Tensor LayerContext::gather(const Tensor& x) const {
  if (!config.sequence_parallel) return x;
  const Tensor whole = activation(x.count * config.tp);
  builder.emit(op::AllGather{Group::tensor, x, whole});
  return whole;
}

Tensor LayerContext::reduce(const Tensor& x) const {
  if (!config.sequence_parallel) {
    if (config.tp > 1) builder.emit(op::AllReduce{Group::tensor, x});
    return x;
  }
  const Tensor part = activation(x.count / config.tp);
  builder.emit(op::ReduceScatter{Group::tensor, x, part});
  return part;
}

void LayerContext::sum_into_gradient(const Tensor& x, Role role, int layer) const {
  const Gradient gradient = store.gradient(role, layer);
  builder.emit(op::ColumnSum{x, gradient.tensor, gradient.accumulate}, Stream::gradient);
}

}  // namespace parorch
