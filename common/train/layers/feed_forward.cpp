#include "common/train/layers/feed_forward.hpp"

#include "common/base/error.hpp"

namespace parorch {

FeedForward::FeedForward(const LayerContext& context, int layer)
    : context_(context),
      spec_(context.model.layer(layer).feed_forward),
      columns_(spec_.width / context.config.tp),
      norm_(context, context.model.layer(layer).norm, Role::mlp_norm, layer),
      up_(context, Role::mlp_in, Role::mlp_bias, layer),
      down_(context, Role::mlp_out, layer, spec_.width) {}

FeedForward::Saved FeedForward::activations(const Tensor& x) const {
  Saved saved{norm_.forward(x)};
  switch (static_cast<int>(spec_.gated)) {
    case 0:
      saved.projected = up_.forward(saved.norm.output, &saved.activated);
      break;
    case 1:
      saved.projected = up_.forward(saved.norm.output);
      saved.activated = context_.activation(context_.tokens() * columns_);
      context_.builder.emit(op::Swiglu{saved.projected, saved.activated, columns_});
      break;
  }
  return saved;
}

Tensor FeedForward::output(const Saved& saved) const {
  return down_.forward(saved.activated, norm_.branch_bias(), saved.norm.input);
}

Tensor FeedForward::backward(const Saved& saved, const Tensor& grad) const {
  return norm_.backward(saved.norm, projections_backward(saved, grad), grad);
}

Tensor FeedForward::projections_backward(const Saved& saved, const Tensor& grad) const {
  const Tensor grad_activated = context_.activation(saved.activated.count);
  switch (static_cast<int>(spec_.gated)) {
    case 0: {
      // It turns `grad_activated` into the projection's gradient, and sums its rows on the way.
      const Tensor row_sums = context_.builder.temporary(
          DType::fp32, ceil_div(context_.tokens(), op::GeluBackward::kRowsToASum) * columns_);
      down_.backward(saved.activated, grad, grad_activated,
                     op::GeluBackward{saved.projected, grad_activated, row_sums, columns_});
      return up_.backward(saved.norm.output, grad_activated, row_sums);
    }
    case 1:
      down_.backward(saved.activated, grad, grad_activated);
      // It turns `projected` into its own gradient.
      context_.builder.emit(op::SwigluBackward{grad_activated, saved.projected, columns_});
      return up_.backward(saved.norm.output, saved.projected);
  }
  unreachable();
}

}  // namespace parorch
