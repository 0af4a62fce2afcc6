// A block's first branch: x + out(attention(qkv(norm(x)))), with heads split over tensor ranks.
#pragma once

#include "common/train/layers/linear.hpp"
#include "common/train/layers/norm.hpp"
#include "common/train/layers/rotary.hpp"

namespace parorch {

class Attention {
 public:
  struct Saved {
    Norm::Saved norm;
    Tensor qkv;       ///< [tokens, (heads + 2 × kv_heads) / tp, head_dim], rotated.
    Tensor attended;  ///< [tokens, heads / tp, head_dim]
    Tensor log_sums;  ///< [batch, heads / tp, seq]
  };

  Attention(const LayerContext& context, const RotaryTables& tables, int layer);

  /// All but the output projection, which the backward pass does not need.
  [[nodiscard]] Saved activations(const Tensor& x) const;
  [[nodiscard]] Tensor output(const Saved& saved) const;
  /// Returns the gradient of x.
  [[nodiscard]] Tensor backward(const Saved& saved, const Tensor& grad) const;

 private:
  const LayerContext& context_;
  const AttentionSpec& spec_;
  op::AttentionShape shape_;
  Tensor angles_;
  Norm norm_;
  ColumnParallelLinear qkv_;
  RowParallelLinear out_;
};

}  // namespace parorch
