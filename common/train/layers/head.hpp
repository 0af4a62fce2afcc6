// The final norm, the output projection and the loss, split by vocabulary over tensor ranks.
#pragma once

#include "common/train/layers/linear.hpp"
#include "common/train/layers/norm.hpp"
#include "common/train/layers/token_batch.hpp"

namespace parorch {

/// The most logits that exist at once. Fewer tokens at a time would slow the matmuls, and each pass
/// reads the head and adds to its gradient, so a large vocabulary gets more.
std::int64_t most_logits(std::int64_t vocab);

class Head {
 public:
  Head(const LayerContext& context, const TokenBatch& batch);

  /// Both passes in one, so that logits live only a moment and only for some tokens at a time.
  /// Returns the gradient of x.
  [[nodiscard]] Tensor forward_backward(const Tensor& x, int microbatch) const;

  /// Puts this rank's share of the mean loss in the program's totals.
  void total_loss() const;

 private:
  void cross_entropy(const Tensor& logits, const Tensor& targets, const Tensor& losses) const;

  const LayerContext& context_;
  const TokenBatch& batch_;
  Norm norm_;
  Linear projection_;
  VocabShard vocab_;
  float per_token_;
  Tensor losses_;
};

}  // namespace parorch
