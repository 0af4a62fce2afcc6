// A block's second branch: down(activation(up(x))), with its width split over tensor
// ranks.
#pragma once

#include "common/train/layers/branch.hpp"

namespace parorch {

class FeedForward {
 public:
  struct Saved {
    Branch::Saved branch;
    Tensor projected;  ///< [tokens, width / tp]; with a gate, the gate's and then as many again.
    Tensor activated;  ///< [tokens, width / tp]
  };

  FeedForward(const LayerContext& context, int layer);

  /// All that comes before the down projection.
  [[nodiscard]] Saved activations(const Tensor& x) const;
  [[nodiscard]] Tensor output(Saved& saved, const Tensor& residual) const;
  /// Returns the gradient of x.
  [[nodiscard]] Tensor backward(const Saved& saved, const Tensor& grad) const;

 private:
  /// The matmuls can do this activation and its gradient themselves.
  [[nodiscard]] bool fuses_gelu() const {
    return !spec_.gated && spec_.activation == Activation::gelu_tanh;
  }
  /// For the caller to emit, with a new tensor as its result.
  [[nodiscard]] op::Activate activate(const Tensor& projected) const;
  /// Returns the gradient of the up projection's input.
  [[nodiscard]] Tensor projections_backward(const Saved& saved, const Tensor& grad) const;

  const LayerContext& context_;
  const FeedForwardSpec& spec_;
  std::int64_t columns_;
  Branch branch_;
  ColumnParallelLinear up_;
  RowParallelLinear down_;
};

}  // namespace parorch
