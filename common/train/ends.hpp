// The model's two ends, both split by vocabulary: the embedding, and the head with its loss.
#pragma once

#include "common/train/layers.hpp"

namespace parorch {

class Ends {
 public:
  explicit Ends(const Layers& layers);

  [[nodiscard]] Tensor embed(int microbatch) const;
  void embed_backward(const Tensor& grad, int microbatch) const;

  /// The head's forward and backward in one, so that logits live only a moment and only for some
  /// tokens at a time. Returns the gradient of x.
  [[nodiscard]] Tensor head(const Tensor& x, int microbatch) const;

  /// Puts this rank's share of the mean loss in the program's totals.
  void total_loss() const;

 private:
  /// `half` is 0 for the inputs and 1 for the targets.
  [[nodiscard]] Tensor ids(int half, int microbatch) const;
  void cross_entropy(const Tensor& logits, const Tensor& targets, const Tensor& losses) const;

  const Layers& layers_;
  Builder& builder_;
  VocabShard vocab_;
  float per_token_;
  Tensor counted_;  ///< With `masked_loss`, after the tokens: how many targets the batch has.
  Tensor losses_;
};

}  // namespace parorch
