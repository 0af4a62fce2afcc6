// One transformer layer: attention, and then or beside it the feed-forward network.
#pragma once

#include "common/train/layers/attention.hpp"
#include "common/train/layers/feed_forward.hpp"

namespace parorch {

class Block {
 public:
  struct Saved {
    Attention::Saved attention;
    FeedForward::Saved feed_forward;

    [[nodiscard]] const Tensor& input() const { return attention.branch.pre.input; }
  };

  Block(const LayerContext& context, const RotaryTables& tables, int layer)
      : spec_(context.model.layer(layer)),
        attention_(context, tables, layer),
        feed_forward_(context, layer) {}

  [[nodiscard]] Tensor forward(const Tensor& x, Saved& saved) const {
    saved.attention = attention_.activations(x);
    const Tensor attended = attention_.output(saved.attention, x);
    saved.feed_forward = feed_forward_.activations(spec_.parallel_residual ? x : attended);
    return feed_forward_.output(saved.feed_forward, attended);
  }

  /// The forward pass without the output projections that the backward pass does not need.
  [[nodiscard]] Saved recompute(const Tensor& x) const {
    Saved saved;
    if (spec_.post_norm) {
      std::ignore = forward(x, saved);
      return saved;
    }
    saved.attention = attention_.activations(x);
    saved.feed_forward = feed_forward_.activations(
        spec_.parallel_residual ? x : attention_.output(saved.attention, x));
    return saved;
  }

  /// Returns the gradient of the block's input.
  [[nodiscard]] Tensor backward(const Saved& saved, const Tensor& grad) const {
    const Tensor below = feed_forward_.backward(saved.feed_forward, grad);
    return attention_.backward(saved.attention, spec_.parallel_residual ? grad : below, below);
  }

 private:
  const LayerSpec& spec_;
  Attention attention_;
  FeedForward feed_forward_;
};

}  // namespace parorch
