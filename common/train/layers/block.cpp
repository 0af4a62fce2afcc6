#include "common/train/layers/block.hpp"

#include <tuple>

namespace parorch {

Block::Block(const LayerContext& context, const RotaryTables& tables, int layer)
    : spec_(context.model.layer(layer)),
      attention_(context, tables, layer),
      mlp_(spec_.experts ? Mlp(Experts(context, *spec_.experts, layer))
                         : Mlp(FeedForward(context, layer))) {}

Tensor Block::forward(const Tensor& x, Saved& saved) const {
  saved.attention = attention_.activations(x);
  const Tensor attended = attention_.output(saved.attention, x);
  return std::visit(
      [&]<class Kind>(const Kind& mlp) {
        auto& own = saved.mlp.emplace<typename Kind::Saved>(
            mlp.activations(spec_.parallel_residual ? x : attended));
        return mlp.output(own, attended);
      },
      mlp_);
}

Block::Saved Block::recompute(const Tensor& x) const {
  Saved saved;
  if (spec_.post_norm) {
    std::ignore = forward(x, saved);
    return saved;
  }
  saved.attention = attention_.activations(x);
  const Tensor input = spec_.parallel_residual ? x : attention_.output(saved.attention, x);
  std::visit([&](const auto& mlp) { saved.mlp = mlp.activations(input); }, mlp_);
  return saved;
}

Tensor Block::backward(const Saved& saved, const Tensor& grad) const {
  const Tensor below = std::visit(
      [&]<class Kind>(const Kind& mlp) {
        return mlp.backward(std::get<typename Kind::Saved>(saved.mlp), grad);
      },
      mlp_);
  return attention_.backward(saved.attention, spec_.parallel_residual ? grad : below, below);
}

}  // namespace parorch
