// The pieces that blocks, the embedding and the head are made of, each forward beside its backward.
// Tensor and sequence parallelism enter only through `gather` and `reduce`.
#pragma once

#include "common/config/config.hpp"
#include "common/config/model.hpp"
#include "common/program/builder.hpp"
#include "common/train/mesh.hpp"
#include "common/train/parameter_store.hpp"

namespace parorch {

/// What a norm's backward needs.
struct Normed {
  Tensor input, stats, output;
};

struct Layers {
  Builder& builder;
  ParameterStore& store;
  const Config& config;
  const ModelSpec& model;
  const Mesh& mesh;

  /// Tokens in a microbatch.
  [[nodiscard]] std::int64_t rows() const { return std::int64_t{config.micro_batch} * config.seq; }
  /// Elements of the residual stream, which sequence parallelism splits by token.
  [[nodiscard]] std::int64_t residual_count() const;
  [[nodiscard]] Tensor activation(std::int64_t count) const;

  /// From the residual stream to all the tokens. The gradient of `reduce`.
  [[nodiscard]] Tensor gather(const Tensor& x) const;
  /// From each rank's partial sum over all the tokens to the residual stream. The gradient of
  /// `gather`.
  [[nodiscard]] Tensor reduce(const Tensor& x) const;

  [[nodiscard]] Normed norm(const Tensor& x, Role role, int layer) const;
  /// `grad_residual` is the gradient that passes the branch by, if there is one.
  [[nodiscard]] Tensor norm_backward(const Normed& saved, const Tensor& grad_out,
                                     const Tensor& grad_residual, Role role, int layer) const;

  /// x[rows, inputs] · weightᵀ, for the caller to add its epilogue to and emit.
  [[nodiscard]] op::Matmul linear(const Tensor& x, const Tensor& weight, std::int64_t inputs) const;
  /// Writes the gradient of x into `grad_x`, and has the optional `then` work on it. The weight's
  /// gradient follows on the gradient stream, beside whatever comes next.
  void linear_backward(const Tensor& x, const Tensor& grad_out, const Tensor& grad_x, Role role,
                       int layer, const std::optional<Op>& then = {}) const;

  /// Sums the rows of `x` into a parameter's gradient.
  void sum_into(const Tensor& x, Role role, int layer) const;

 private:
  [[nodiscard]] std::int64_t inputs_of(Role role) const;
};

}  // namespace parorch
