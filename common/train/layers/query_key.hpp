// What happens to queries and keys between their projection and attention: their norm, and rotary
// positions.
#pragma once

#include "common/train/layers/context.hpp"

namespace parorch {

class QueryKey {
 public:
  /// Both absent without a norm.
  struct Saved {
    Tensor input;  ///< [tokens, heads + kv_heads, head_dim]
    Tensor sums;   ///< Of a norm over all heads: [tokens, 2].
  };

  /// `angles` is absent for a layer without rotary positions.
  QueryKey(const LayerContext& context, const op::AttentionShape& shape, const Tensor& angles,
           int layer);

  /// Both work in place.
  [[nodiscard]] Saved forward(const Tensor& qkv) const;
  void backward(const Saved& saved, const Tensor& grad_qkv) const;

 private:
  /// This rank's part of the layer's weights or their gradient: the queries', and the keys'.
  [[nodiscard]] std::pair<Tensor, Tensor> own_parts(const Tensor& vectors) const;
  [[nodiscard]] op::QueryKeyScaling scaling(const Tensor& sums) const;
  [[nodiscard]] Tensor sums_over_ranks(const Tensor& qkv, const Tensor& input) const;
  void weight_gradient(const Tensor& terms) const;

  const LayerContext& context_;
  const LayerSpec& spec_;
  op::AttentionShape shape_;
  int layer_;
  Tensor fused_angles_;  ///< The norm's kernel rotates by these.
  Tensor own_angles_;    ///< These need a kernel of their own.
};

}  // namespace parorch
