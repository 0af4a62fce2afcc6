// A block's second branch as a mixture of experts: the weighted sum of the experts that a router
// chooses for each token, plus the shared expert if there is one.
//
// Expert-parallel ranks have different experts. Tensor-parallel ranks split each expert as they do
// a feed-forward network: all route the same tokens alike, and one reduction sums their terms.
#pragma once

#include "common/train/layers/branch.hpp"
#include "common/train/layers/dispatcher.hpp"

namespace parorch {

class Experts {
 public:
  /// A gated feed-forward network's activations, for tokens or for the experts' rows.
  struct Network {
    Tensor input, projected, activated, output;
  };
  struct Saved {
    Branch::Saved branch;
    op::Route route, shared_gate;
    Dispatcher::Plan plan;
    Network routed;  ///< Its output is back on the tokens' rank.
    Network shared;
  };

  Experts(const LayerContext& context, const ExpertsSpec& spec, int layer);

  /// All that comes before the outputs are summed.
  [[nodiscard]] Saved activations(const Tensor& x) const;
  [[nodiscard]] Tensor output(const Saved& saved, const Tensor& residual) const;
  /// Returns the gradient of x.
  [[nodiscard]] Tensor backward(const Saved& saved, const Tensor& grad) const;

 private:
  struct Projection {
    Role weight, bias;
    int outputs, inputs;
  };

  [[nodiscard]] op::Route route(const Tensor& input, Role role, op::Route settings) const;
  /// Adds to `grad_input`.
  void route_backward(const Tensor& input, Role role, op::RouteBackward backward,
                      const Tensor& grad_input) const;
  /// Whether this rank adds the projection's bias, which is whole only after the ranks' sum.
  [[nodiscard]] bool adds_bias(const Projection& projection) const;
  /// These two return the matmul for the caller to emit, with a new tensor as its result.
  [[nodiscard]] op::GroupedMatmul project(const Projection& projection, const Tensor& x,
                                          const op::ExpertRows& rows) const;
  [[nodiscard]] op::GroupedMatmul input_gradient(const Projection& projection, const Tensor& grad,
                                                 const op::ExpertRows& rows) const;
  /// In fp8 where the projection is, and then it emits the casts.
  [[nodiscard]] op::GroupedMatmul in_own_type(const Projection& projection,
                                              const op::GroupedMatmul& matmul) const;
  void emit(const Projection& projection, op::GroupedMatmul matmul,
            const std::optional<Op>& then = {}) const;
  void weight_gradient(const Projection& projection, const Tensor& x, const Tensor& grad,
                       const op::ExpertRows& rows) const;
  /// For the caller to emit, likewise.
  [[nodiscard]] op::Activate activate_routed(const Tensor& projected,
                                             const op::ExpertRows& rows) const;
  /// From the gradient of the local experts' outputs to that of this rank's rows.
  [[nodiscard]] Tensor routed_backward(const Saved& saved, const Tensor& input,
                                       const Tensor& grad_outputs) const;
  [[nodiscard]] Tensor activate_shared(const Tensor& projected) const;
  void shared_forward(const Tensor& input, Saved& saved) const;
  void shared_backward(const Saved& saved, const Tensor& input, Tensor grad,
                       const Tensor& grad_input) const;
  /// How many tokens chose each expert, on all the context-parallel ranks.
  [[nodiscard]] Tensor choices_of_microbatch(const Tensor& counts) const;
  void count_tokens(const Tensor& counts) const;

  const LayerContext& context_;
  const ExpertsSpec& spec_;
  const FeedForwardSpec& shared_spec_;
  int layer_;
  int width_, columns_, shared_columns_;
  Projection in_, out_;
  Branch branch_;
  Dispatcher dispatcher_;
  Linear shared_in_, shared_out_;
};

}  // namespace parorch
