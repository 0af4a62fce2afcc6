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
  const auto input = [&] { return up_.prefetch(branch_.input(saved.branch)); };
  if (fuses_gelu()) {
    // It turns `grad_activated` into the projection's gradient, and sums its rows on the way.
    const Tensor row_sums = context_.builder.temporary(
        DType::fp32, ceil_div(context_.tokens(), op::GeluBackward::kRowsToASum) * columns_);
    down_.backward(activated, grad, grad_activated,
                   op::GeluBackward{saved.projected, grad_activated, row_sums, columns_});
    return up_.backward(input(), grad_activated, row_sums);
  }
  // It turns `projected` into its own gradient.
  down_.backward(activated, grad, grad_activated,
                 op::ActivateBackward{grad_activated, saved.projected, columns_, spec_.activation,
                                      spec_.gated});
  return up_.backward(input(), saved.projected);
}

}  // namespace parorch
