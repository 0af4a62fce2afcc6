// One transformer layer: attention, and then the feed-forward network.
#pragma once

#include "common/train/layers/attention.hpp"
#include "common/train/layers/feed_forward.hpp"

namespace parorch {

class Block {
 public:
  struct Saved {
    Attention::Saved attention;
    FeedForward::Saved feed_forward;

    [[nodiscard]] const Tensor& input() const { return attention.norm.input; }
  };

  Block(const LayerContext& context, const RotaryTables& tables, int layer)
      : attention_(context, tables, layer), feed_forward_(context, layer) {}

  /// All of the forward pass that the backward pass needs, which is what recompute repeats.
  [[nodiscard]] Saved activations(const Tensor& x) const {
    Saved saved{attention_.activations(x)};
    saved.feed_forward = feed_forward_.activations(attention_.output(saved.attention));
    return saved;
  }
  /// The rest of the forward pass.
  [[nodiscard]] Tensor output(const Saved& saved) const {
    return feed_forward_.output(saved.feed_forward);
  }
  /// Returns the gradient of the block's input.
  [[nodiscard]] Tensor backward(const Saved& saved, const Tensor& grad) const {
    return attention_.backward(saved.attention, feed_forward_.backward(saved.feed_forward, grad));
  }

 private:
  Attention attention_;
  FeedForward feed_forward_;
};

}  // namespace parorch
