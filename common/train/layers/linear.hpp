// Linear layers: y[tokens, outputs] = x[tokens, inputs] · weightᵀ + bias, with Megatron's two ways
// of splitting one over tensor-parallel ranks.
#pragma once

#include <functional>
#include <optional>

#include "common/train/layers/context.hpp"

namespace parorch {

/// This rank's matrix, with no communication. Every matrix multiplication with a weight is here.
class Linear {
 public:
  /// What the same kernel does to the result.
  struct Epilogue {
    Tensor bias;
    Tensor residual;
    Tensor* gelu = nullptr;                ///< Is set to a further output, the result's GELU.
    bool in_fp32 = false;                  ///< Only for a layer without adapters.
    std::optional<op::Activate> activate;  ///< Its `x` is set to the result.
  };

  Linear(const LayerContext& context, Role role, int layer, std::int64_t inputs)
      : context_(context), role_(role), layer_(layer), inputs_(inputs) {}

  [[nodiscard]] Tensor forward(const Tensor& x, const Epilogue& epilogue) const;
  /// Writes the gradient of x + the optional `addend` into `grad_x`, and has the optional `then`
  /// work on it. Returns what `weight_gradient` needs of that, which is absent without adapters.
  [[nodiscard]] Tensor input_gradient(const Tensor& grad_out, const Tensor& grad_x,
                                      const Tensor& addend = {},
                                      const std::optional<Op>& then = {}) const;
  /// Hands the gradients of its weight or adapters to the schedule. It reads its operands only if
  /// it `trains`.
  void weight_gradient(const Tensor& x, const Tensor& grad_out, const Tensor& grad_down) const;
  /// Both.
  void backward(const Tensor& x, const Tensor& grad_out, const Tensor& grad_x) const {
    weight_gradient(x, grad_out, input_gradient(grad_out, grad_x));
  }
  /// The same, but adds to `grad_x`.
  void add_backward(const Tensor& x, const Tensor& grad_out, const Tensor& grad_x) const {
    weight_gradient(x, grad_out, input_gradient(grad_out, grad_x, grad_x));
  }
  /// Whether its weight trains, or an adapter of it.
  [[nodiscard]] bool trains() const;

 private:
  [[nodiscard]] std::int64_t outputs() const {
    return context_.store.parameter(role_, layer_)->count / inputs_;
  }

  [[nodiscard]] bool in_fp8() const { return context_.in_fp8(role_, layer_, outputs(), inputs_); }
  /// Pairs the matmul with `then`, or else with an update that is due.
  void emit(op::Matmul matmul, const std::optional<Op>& then) const;

  const LayerContext& context_;
  Role role_;
  int layer_;
  std::int64_t inputs_;
};

/// Split by outputs: from the residual stream to [tokens, outputs / tp].
class ColumnParallelLinear {
 public:
  ColumnParallelLinear(const LayerContext& context, Role weight, Role bias, int layer)
      : context_(context),
        linear_(context, weight, layer, context.model.width),
        bias_(bias),
        layer_(layer) {}

  /// It adds its own bias to the epilogue.
  [[nodiscard]] Tensor forward(const Tensor& x, Linear::Epilogue epilogue = {}) const;
  /// Starts to gather x for `backward`, beside whatever is emitted between the two.
  [[nodiscard]] Tensor prefetch(const Tensor& x) const;
  /// Returns the gradient of x. `row_sums` has partial sums of `grad_out`'s rows, if the caller has
  /// them already.
  [[nodiscard]] Tensor backward(const Tensor& prefetched, const Tensor& grad_out,
                                const Tensor& row_sums = {}) const;

 private:
  const LayerContext& context_;
  Linear linear_;
  Role bias_;
  int layer_;
};

/// Split by inputs: from [tokens, inputs / tp] to the residual stream.
class RowParallelLinear {
 public:
  RowParallelLinear(const LayerContext& context, Role weight, int layer, std::int64_t inputs)
      : context_(context), linear_(context, weight, layer, inputs / context.config.tp) {}

  /// scale · (the projection + bias) + residual, of which `bias` and `residual` are optional.
  [[nodiscard]] Tensor forward(const Tensor& x, const Tensor& bias, const Tensor& residual,
                               double scale = 1) const;
  /// Writes the gradient of x, for the optional `then` to work on. The caller sees to `bias` and
  /// `scale`, and calls the result once it has started to reduce the branch's input gradient. That
  /// emits the weight gradient, which so runs beside the reduction and the next branch's gather.
  [[nodiscard]] std::function<void()> backward(const Tensor& x, const Tensor& grad_out,
                                               const Tensor& grad_x,
                                               const std::optional<Op>& then = {}) const;

 private:
  const LayerContext& context_;
  Linear linear_;
};

}  // namespace parorch
