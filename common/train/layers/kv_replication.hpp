// Tensor parallelism beyond the key-value heads. The projections' weights stay evenly split, so
// each rank computes a part of one head; an all-gather then gives it the whole head that its
// queries use. No weight is replicated, so ZeRO, the norm and checkpoints need no special case.
#pragma once

#include "common/train/layers/context.hpp"

namespace parorch {

class KvReplication {
 public:
  KvReplication(const LayerContext& context, const AttentionSpec& spec);

  /// From the projection's [tokens, queries + 2 · part] to [tokens, queries + 2 · head_dim]. Both
  /// return their argument where tp does not exceed the key-value heads.
  [[nodiscard]] Tensor forward(const Tensor& projected) const;
  [[nodiscard]] Tensor backward(const Tensor& grad_qkv) const;

 private:
  /// Copies between all ranks' parts[tp, tokens, 2 · part] and this rank's whole head in `qkv`.
  void copy_head(const Tensor& parts, const Tensor& qkv, bool back) const;

  const LayerContext& context_;
  Axis tensor_;
  int replicas_;
  std::int64_t tokens_, queries_, part_;
};

}  // namespace parorch
