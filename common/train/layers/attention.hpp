// A block's first branch: out(attention(qkv(x))), with heads split over tensor ranks.
#pragma once

#include "common/train/layers/branch.hpp"
#include "common/train/layers/core_attention.hpp"
#include "common/train/layers/kv_replication.hpp"
#include "common/train/layers/latent_attention.hpp"
#include "common/train/layers/query_key.hpp"
#include "common/train/layers/rotary.hpp"

namespace parorch {

class Attention {
 public:
  struct Saved {
    Branch::Saved branch;
    QueryKey::Saved query_key;
    LatentProjections::Saved latent;
    Tensor qkv;       ///< [tokens, (heads + 2 × kv_heads) / tp, head_dim], rotated.
    Tensor attended;  ///< [tokens, heads / tp, head_dim]
    Tensor log_sums;  ///< [batch · chunks, heads / tp, a chunk's tokens]
  };

  Attention(const LayerContext& context, const RotaryTables& tables, int layer);

  /// All that comes before the output projection.
  [[nodiscard]] Saved activations(const Tensor& x) const;
  [[nodiscard]] Tensor output(Saved& saved, const Tensor& residual) const;
  /// From the gradient of `output` to that of x, with `grad_residual` added.
  [[nodiscard]] Tensor backward(const Saved& saved, const Tensor& grad,
                                const Tensor& grad_residual) const;

 private:
  const LayerContext& context_;
  const AttentionSpec& spec_;
  op::AttentionShape shape_;
  int layer_;
  Branch branch_;
  CoreAttention core_;
  KvReplication replication_;
  QueryKey query_key_;
  ColumnParallelLinear qkv_;
  RowParallelLinear out_;
  std::optional<LatentProjections> latent_;  ///< In place of `qkv_` and the two before it.
};

}  // namespace parorch
