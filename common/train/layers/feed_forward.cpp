#include "common/train/layers/feed_forward.hpp"

namespace parorch {

FeedForward::FeedForward(const LayerContext& context, int layer)
    : context_(context),
      spec_(context.model.layer(layer).feed_forward),
      columns_(spec_.width / context.config.tp),
      branch_(context, {Role::mlp_norm, Role::mlp_out_bias, Role::mlp_post_norm}, layer),
      up_(context, Role::mlp_in, Role::mlp_bias, layer),
      down_(context, Role::mlp_out, layer, spec_.width) {}

FeedForward::Saved FeedForward::activations(const Tensor& x) const {
  Saved saved{branch_.open(x)};
  Linear::Epilogue epilogue;
  if (fuses_gelu()) {
    epilogue.gelu = &saved.activated;
  } else {
    saved.activated = epilogue.activate.emplace(activate({})).out;
  }
  saved.projected = up_.forward(saved.branch.pre.output, epilogue);
  return saved;
}

op::Activate FeedForward::activate(const Tensor& projected) const {
  return {projected, context_.activation(context_.tokens() * columns_), columns_, spec_.activation,
          spec_.gated};
}

Tensor FeedForward::output(Saved& saved, const Tensor& residual) const {
  return branch_.close(saved.branch, down_, saved.activated, residual);
}

Tensor FeedForward::backward(const Saved& saved, const Tensor& grad) const {
  return branch_.open_backward(
      saved.branch, projections_backward(saved, branch_.close_backward(saved.branch, grad)), grad);
}

Tensor FeedForward::projections_backward(const Saved& saved, const Tensor& grad) const {
  const Tensor activated = context_.kept_or_recomputed(saved.activated, [&] {
    const op::Activate again = activate(saved.projected);
    context_.builder.emit(again);
    return again.out;
  });
  const Tensor grad_activated = context_.activation(activated.count);
  // GeluBackward turns `grad_activated` into the projection's gradient, and sums its rows on the
  // way. ActivateBackward turns `projected` into its own gradient.
  Tensor row_sums;
  Op activation_backward = op::ActivateBackward{grad_activated, saved.projected, columns_,
                                                spec_.activation, spec_.gated};
  if (fuses_gelu()) {
    row_sums = context_.builder.temporary(
        DType::fp32, ceil_div(context_.tokens(), op::GeluBackward::kRowsToASum) * columns_);
    activation_backward = op::GeluBackward{saved.projected, grad_activated, row_sums, columns_};
  }
  const auto down_weight_gradient =
      down_.backward(activated, grad, grad_activated, activation_backward);
  const Tensor grad_input = up_.backward(up_.prefetch(branch_.input(saved.branch)),
                                         fuses_gelu() ? grad_activated : saved.projected, row_sums);
  down_weight_gradient();
  return grad_input;
}

}  // namespace parorch
