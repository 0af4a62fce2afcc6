#include "common/train/layers/norm.hpp"

namespace parorch {
namespace {

/// About one for each multiprocessor of a GPU; more would cost more traffic than they hide.
constexpr std::int64_t kNormParts = 128;

}  // namespace

Tensor Norm::vector(int index) const {
  const Tensor vectors = context_.store.weight(role_, layer_);
  return vectors.count > index * columns_ ? vectors.slice(index * columns_, columns_) : Tensor{};
}

Norm::Saved Norm::forward(const Tensor& x, const Tensor& residual) const {
  const Saved saved{x, context_.builder.temporary(DType::fp32, 2 * x.count / columns_),
                    context_.activation(x.count)};
  context_.builder.emit(op::Norm{.x = x,
                                 .weight = vector(0),
                                 .bias = vector(1),
                                 .out = saved.output,
                                 .stats = saved.stats,
                                 .eps = static_cast<float>(spec_.eps),
                                 .weight_offset = spec_.zero_centered ? 1.F : 0.F,
                                 .residual = residual});
  return saved;
}

Tensor Norm::backward(const Saved& saved, const Tensor& grad_out,
                      const Tensor& grad_residual) const {
  const std::int64_t count = context_.store.weight(role_, layer_).count;
  const std::int64_t parts = std::min(kNormParts, ceil_div(context_.tokens(), 8));
  const op::NormBackward backward{.grad_out = grad_out,
                                  .x = saved.input,
                                  .weight = vector(0),
                                  .stats = saved.stats,
                                  .grad_residual = grad_residual,
                                  .grad_x = context_.activation(saved.input.count),
                                  .partial = context_.builder.temporary(DType::fp32, parts * count),
                                  .sums = static_cast<int>(count / columns_),
                                  .rms = spec_.kind == NormKind::rms_norm,
                                  .weight_offset = spec_.zero_centered ? 1.F : 0.F};
  context_.builder.emit(backward);
  context_.sum_into_gradient(backward.partial, role_, layer_);
  return backward.grad_x;
}

}  // namespace parorch
