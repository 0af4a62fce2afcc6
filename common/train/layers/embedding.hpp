// The token embedding, split by vocabulary over tensor ranks, plus learned positions if it has
// them.
#pragma once

#include "common/train/layers/context.hpp"

namespace parorch {

class Embedding {
 public:
  explicit Embedding(const LayerContext& context)
      : context_(context), own_ids_(vocab_shard(context.model, context.mesh.tensor()).ids) {}

  /// From ids[tokens] to the residual stream.
  [[nodiscard]] Tensor forward(const Tensor& ids) const;
  void backward(const Tensor& ids, const Tensor& grad) const;

 private:
  const LayerContext& context_;
  Range own_ids_;
};

}  // namespace parorch
