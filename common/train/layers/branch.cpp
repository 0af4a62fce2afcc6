#include "common/train/layers/branch.hpp"

namespace parorch {

Branch::Branch(const LayerContext& context, Roles roles, int layer)
    : context_(context),
      spec_(context.model.layer(layer)),
      out_bias_(roles.out_bias),
      layer_(layer),
      pre_norm_(context, spec_.norm, roles.pre_norm, layer),
      post_norm_(context, spec_.norm, roles.post_norm, layer) {}

Branch::Saved Branch::open(const Tensor& x) const {
  return {spec_.pre_norm ? pre_norm_.forward(x) : Norm::Saved{.input = x, .output = x}};
}

Tensor Branch::close(Saved& saved, const RowParallelLinear& out, const Tensor& x,
                     const Tensor& residual) const {
  const Tensor bias =
      bias_follows_norm(spec_) ? pre_norm_.branch_bias() : context_.store.weight(out_bias_, layer_);
  if (!spec_.post_norm) return out.forward(x, bias, residual, spec_.residual_scale);
  const bool scales = spec_.residual_scale != 1;
  saved.post = post_norm_.forward(out.forward(x, bias, {}), scales ? Tensor{} : residual);
  const Tensor result = saved.post.output;
  if (scales)
    context_.builder.emit(
        op::Add{result, residual, {}, result, static_cast<float>(spec_.residual_scale)});
  return result;
}

Tensor Branch::input(const Saved& saved) const {
  return context_.kept_or_recomputed(saved.pre.output,
                                     [&] { return open(saved.pre.input).pre.output; });
}

Tensor Branch::close_backward(const Saved& saved, const Tensor& grad) const {
  Tensor grad_out = context_.scaled(grad, spec_.residual_scale);
  if (spec_.post_norm) grad_out = post_norm_.backward(saved.post, grad_out, {});
  context_.sum_into_gradient(grad_out, out_bias_, layer_);
  return grad_out;
}

Tensor Branch::open_backward(const Saved& saved, const Tensor& grad,
                             const Tensor& grad_residual) const {
  if (spec_.pre_norm) return pre_norm_.backward(saved.pre, grad, grad_residual);
  context_.builder.emit(op::Add{grad, grad_residual, {}, grad});
  return grad;
}

}  // namespace parorch
