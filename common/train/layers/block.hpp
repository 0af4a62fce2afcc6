// One transformer layer: attention, and then or beside it the feed-forward network or the experts.
#pragma once

#include <variant>

#include "common/train/layers/attention.hpp"
#include "common/train/layers/experts.hpp"
#include "common/train/layers/feed_forward.hpp"

namespace parorch {

class Block {
 public:
  struct Saved {
    Attention::Saved attention;
    std::variant<FeedForward::Saved, Experts::Saved> mlp;

    [[nodiscard]] const Tensor& input() const { return attention.branch.pre.input; }
  };

  Block(const LayerContext& context, const RotaryTables& tables, int layer);

  [[nodiscard]] Tensor forward(const Tensor& x, Saved& saved) const;
  /// The forward pass without the output projections that the backward pass does not need.
  [[nodiscard]] Saved recompute(const Tensor& x) const;
  /// Returns the gradient of the block's input.
  [[nodiscard]] Tensor backward(const Saved& saved, const Tensor& grad) const;

 private:
  using Mlp = std::variant<FeedForward, Experts>;

  const LayerSpec& spec_;
  Attention attention_;
  Mlp mlp_;
};

}  // namespace parorch
