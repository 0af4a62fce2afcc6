// The transformer block of both families. It knows nothing of ZeRO or pipelines.
#pragma once

#include "common/train/layers.hpp"

namespace parorch {

/// One of a block's two branches: x + out(mix(in(norm(x)))).
struct BranchActivations {
  Normed normed;
  Tensor projected;  ///< in(…): the queries, keys and values, or the MLP's pre-activation.
  Tensor mixed;      ///< mix(…): the attention's output, or the activation.
};

struct BlockActivations {
  BranchActivations attention, mlp;
  Tensor log_sums;
};

class Blocks {
 public:
  explicit Blocks(const Layers& layers);

  /// All of the forward pass that the backward pass needs, which is what recompute repeats.
  [[nodiscard]] BlockActivations activations(const Tensor& x, int layer) const;
  /// The rest of the forward pass.
  [[nodiscard]] Tensor output(const BlockActivations& saved, int layer) const;
  /// Returns the gradient of the block's input.
  [[nodiscard]] Tensor backward(const BlockActivations& saved, const Tensor& grad, int layer) const;

 private:
  struct Roles {
    Role norm, in, bias, out;
  };
  static constexpr Roles kAttention{Role::attention_norm, Role::qkv, Role::qkv_bias,
                                    Role::attention_out};
  static constexpr Roles kMlp{Role::mlp_norm, Role::mlp_in, Role::mlp_bias, Role::mlp_out};

  op::Matmul enter(BranchActivations& saved, const Tensor& x, Roles roles, int layer) const;
  [[nodiscard]] Tensor enter_backward(const BranchActivations& saved, const Tensor& grad_projected,
                                      const Tensor& grad, Roles roles, int layer) const;
  [[nodiscard]] Tensor leave(const BranchActivations& saved, Roles roles, int layer) const;
  void leave_backward(const BranchActivations& saved, const Tensor& grad, const Tensor& grad_mixed,
                      Roles roles, int layer, const std::optional<Op>& then = {}) const;

  void attention(BlockActivations& saved, const Tensor& x, int layer) const;
  [[nodiscard]] Tensor attention_backward(const BlockActivations& saved, const Tensor& grad,
                                          int layer) const;
  void mlp(BranchActivations& saved, const Tensor& x, int layer) const;
  [[nodiscard]] Tensor mlp_backward(const BranchActivations& saved, const Tensor& grad,
                                    int layer) const;

  const Layers& layers_;
  Builder& builder_;
  bool llama_;
  op::AttentionShape shape_;
  std::int64_t mlp_columns_;
  Tensor angles_;
};

}  // namespace parorch
