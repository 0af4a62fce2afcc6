// What every layer records its operations with. A layer knows nothing of ZeRO or pipelines, and
// tensor and sequence parallelism enter only through `gather` and `reduce`.
#pragma once

#include <functional>

#include "common/config/config.hpp"
#include "common/model/spec.hpp"
#include "common/program/builder.hpp"
#include "common/train/mesh.hpp"
#include "common/train/parameter_store.hpp"

namespace parorch {

/// A matrix's gradient that has yet to be computed. No later layer needs it, so the schedule may
/// place it anywhere before that gradient is reduced.
struct WeightGradient {
  op::Matmul matmul;  ///< Without its output.
  Role role;
  int layer;
  Adapter adapter = Adapter::none;
};

/// A matrix within a wider one, whose rows are `stride` elements long.
struct Submatrix {
  Tensor whole;
  std::int64_t stride = 0;
  std::int64_t column = 0;
  std::int64_t row = 0;
};

op::CopyMatrix copy_matrix(const Submatrix& from, const Submatrix& to, std::int64_t rows,
                           std::int64_t columns);

struct LayerContext {
  Builder& builder;
  ParameterStore& store;
  const Config& config;
  const ModelSpec& model;
  const Mesh& mesh;
  std::function<void(const WeightGradient&)> schedule;

  /// In a microbatch.
  [[nodiscard]] std::int64_t tokens() const {
    return std::int64_t{config.micro_batch} * config.seq;
  }
  /// Of the microbatch that is being recorded, within the global batch.
  [[nodiscard]] std::int64_t first_token() const {
    return builder.program().samples.begin * config.seq + builder.label.microbatch * tokens();
  }
  /// Elements of the residual stream: [tokens, width], or under sequence parallelism
  /// [tokens / tp, width].
  [[nodiscard]] std::int64_t residual_count() const;
  [[nodiscard]] Tensor activation(std::int64_t count) const;

  /// From the residual stream to all the tokens. The gradient of `reduce`.
  [[nodiscard]] Tensor gather(const Tensor& x) const;
  /// From each rank's partial sum over all the tokens to the residual stream. The gradient of
  /// `gather`.
  [[nodiscard]] Tensor reduce(const Tensor& x) const;

  /// factor · x, in a new tensor unless the factor is 1.
  [[nodiscard]] Tensor scaled(const Tensor& x, double factor) const;

  /// Sums the rows of `x` into a vector's gradient, if there is such a vector and it trains.
  void sum_into_gradient(const Tensor& x, Role role, int layer) const;
};

}  // namespace parorch
