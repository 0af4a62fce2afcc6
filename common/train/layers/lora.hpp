// The LoRA adapters of one linear layer, which add scale · (x · Aᵀ) · Bᵀ to its result.
//
// A layer such as the fused query, key and value projection may have several. Their A matrices lie
// one below the other, and their B matrices are set out as one block-diagonal matrix, so that two
// matmuls serve them all. Nothing is kept for the backward pass, since x · Aᵀ is cheap to repeat.
#pragma once

#include "common/train/layers/context.hpp"

namespace parorch {

class Lora {
 public:
  Lora(const LayerContext& context, Role role, int layer, std::int64_t inputs,
       std::int64_t outputs);

  /// Whether the layer has adapters; the rest needs some.
  explicit operator bool() const { return static_cast<bool>(a_); }

  /// out = their term + the optional addend.
  void forward(const Tensor& x, const Tensor& addend, const Tensor& out) const;
  /// Writes their term of x's gradient + the optional addend, and returns the gradient of x · Aᵀ.
  [[nodiscard]] Tensor input_gradient(const Tensor& grad_out, const Tensor& addend,
                                      const Tensor& grad_x) const;
  void weight_gradients(const Tensor& x, const Tensor& grad_out, const Tensor& grad_down) const;

 private:
  /// x · Aᵀ, [tokens, ranks_]
  [[nodiscard]] Tensor project_down(const Tensor& x, Stream stream) const;
  /// scale · the B matrices, [outputs_, ranks_]
  [[nodiscard]] Tensor block_diagonal() const;
  /// The copies that scale each of the `packed` B matrices into its block, or back.
  [[nodiscard]] std::vector<op::CopyMatrix> block_copies(const Tensor& packed,
                                                         const Tensor& diagonal, bool back) const;

  const LayerContext& context_;
  Role role_;
  int layer_;
  std::int64_t inputs_, outputs_;
  Tensor a_;
  std::int64_t ranks_;  ///< Of all its adapters together.
};

}  // namespace parorch
