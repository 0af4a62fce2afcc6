// A block's second branch: x + down(activation(up(norm(x)))), with its width split over tensor
// ranks.
#pragma once

#include "common/train/layers/linear.hpp"
#include "common/train/layers/norm.hpp"

namespace parorch {

class FeedForward {
 public:
  struct Saved {
    Norm::Saved norm;
    Tensor projected;  ///< [tokens, width / tp]; with a gate, the gate's and then as many again.
    Tensor activated;  ///< [tokens, width / tp]
  };

  FeedForward(const LayerContext& context, int layer);

  /// All but the down projection, which the backward pass does not need.
  [[nodiscard]] Saved activations(const Tensor& x) const;
  [[nodiscard]] Tensor output(const Saved& saved) const;
  /// Returns the gradient of x.
  [[nodiscard]] Tensor backward(const Saved& saved, const Tensor& grad) const;

 private:
  /// Returns the gradient of the norm's output.
  [[nodiscard]] Tensor projections_backward(const Saved& saved, const Tensor& grad) const;

  const LayerContext& context_;
  const FeedForwardSpec& spec_;
  std::int64_t columns_;
  Norm norm_;
  ColumnParallelLinear up_;
  RowParallelLinear down_;
};

}  // namespace parorch
