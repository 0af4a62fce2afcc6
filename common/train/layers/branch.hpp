// What surrounds attention and the feed-forward network on the residual stream:
// residual + residual_scale · post_norm(branch(pre_norm(x)) + bias).
#pragma once

#include "common/train/layers/linear.hpp"
#include "common/train/layers/norm.hpp"

namespace parorch {

class Branch {
 public:
  struct Roles {
    Role pre_norm, out_bias, post_norm;
  };
  struct Saved {
    Norm::Saved pre;  ///< Without a norm there, its output is its input.
    Norm::Saved post;
  };

  Branch(const LayerContext& context, Roles roles, int layer);

  [[nodiscard]] Saved open(const Tensor& x) const;
  /// Ends the branch with its output projection of `x`.
  [[nodiscard]] Tensor close(Saved& saved, const RowParallelLinear& out, const Tensor& x,
                             const Tensor& residual) const;

  /// `open`'s output, for the backward pass.
  [[nodiscard]] Tensor input(const Saved& saved) const;
  /// From the gradient of `close`'s result to that of the projection.
  [[nodiscard]] Tensor close_backward(const Saved& saved, const Tensor& grad) const;
  /// From the gradient of `open`'s output to that of x, with `grad_residual` added.
  [[nodiscard]] Tensor open_backward(const Saved& saved, const Tensor& grad,
                                     const Tensor& grad_residual) const;

 private:
  const LayerContext& context_;
  const LayerSpec& spec_;
  Role out_bias_;
  int layer_;
  Norm pre_norm_, post_norm_;
};

}  // namespace parorch
