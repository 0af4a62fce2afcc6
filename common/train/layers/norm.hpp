// LayerNorm and RMSNorm over the residual stream, or over rows of so many `columns`.
#pragma once

#include "common/train/layers/context.hpp"

namespace parorch {

class Norm {
 public:
  struct Saved {
    Tensor input, stats, output;
  };

  Norm(const LayerContext& context, const NormSpec& spec, Role role, int layer = kNoLayer,
       int columns = 0)
      : context_(context),
        spec_(spec),
        role_(role),
        layer_(layer),
        columns_(columns > 0 ? columns : context.model.width) {}

  /// Its output also has the optional `residual`.
  [[nodiscard]] Saved forward(const Tensor& x, const Tensor& residual = {}) const;
  /// `grad_residual` is the gradient that passes the branch by, if there is one.
  [[nodiscard]] Tensor backward(const Saved& saved, const Tensor& grad_out,
                                const Tensor& grad_residual) const;

  /// Of the branch's output projection; absent unless it has one and `bias_follows_norm`. Its
  /// gradient is the sum of `grad_residual`'s rows, which `backward` reads anyway.
  [[nodiscard]] Tensor branch_bias() const { return vector(2); }

 private:
  [[nodiscard]] Tensor vector(int index) const;

  const LayerContext& context_;
  NormSpec spec_;
  Role role_;
  int layer_;
  std::int64_t columns_;
};

}  // namespace parorch
