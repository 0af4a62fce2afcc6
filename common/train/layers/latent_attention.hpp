// The queries, keys and values of multi-head latent attention. Every tensor-parallel rank repeats
// the small projections down to the latents, and has its heads of the projections up from them.
#pragma once

#include "common/train/layers/linear.hpp"
#include "common/train/layers/norm.hpp"

namespace parorch {

class LatentProjections {
 public:
  struct Saved {
    Norm::Saved query, key_value;
  };

  LatentProjections(const LayerContext& context, const LatentSpec& spec,
                    const op::AttentionShape& shape, const Tensor& angles, int layer);

  /// From the residual stream to qkv, rotated.
  [[nodiscard]] Tensor forward(const Tensor& x, Saved& saved) const;
  /// Returns the gradient of x.
  [[nodiscard]] Tensor backward(const Tensor& x, const Saved& saved, const Tensor& grad_qkv) const;

 private:
  [[nodiscard]] op::LatentQkv layout(const Tensor& queries, const Tensor& key_values,
                                     const Tensor& latent, const Tensor& qkv) const;

  const LayerContext& context_;
  const LatentSpec& spec_;
  op::AttentionShape shape_;
  Tensor angles_;
  Linear query_down_, query_up_, kv_down_, kv_up_;
  Norm query_norm_, kv_norm_;
};

}  // namespace parorch
