// What every layer records its operations with. A layer knows nothing of ZeRO or pipelines, and
// tensor and sequence parallelism enter only through `gather` and `reduce`.
#pragma once

#include <functional>
#include <utility>

#include "common/config/config.hpp"
#include "common/model/spec.hpp"
#include "common/program/builder.hpp"
#include "common/train/layers/fp8.hpp"
#include "common/train/mesh.hpp"
#include "common/train/parameter_store.hpp"
#include "common/train/sequence_shard.hpp"

namespace parorch {

/// Calls that emit the gradients of parameters. No later layer needs those, so the schedule may
/// make them at any time before the gradients are reduced.
using WeightGradients = std::vector<std::function<void()>>;

/// Rows of a microbatch whose tokens follow each other in the global batch.
struct TokenRun {
  Range rows;
  int position = 0;              ///< Of its first token, in its sequence.
  std::int64_t first_token = 0;  ///< And in the global batch.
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
  Fp8Casts& casts;
  WeightGradients* pending = nullptr;  ///< Set while the schedule puts them off.
  /// With `isolate_records`: int32 [tokens], each token's position in its record, of the microbatch
  /// that is being recorded.
  Tensor positions;

  /// Has `emit` called now or later. It must capture no layer by reference, and nothing that
  /// follows may change its tensors in place.
  template <class Emit>
  void schedule(Emit emit) const {
    if (pending != nullptr) {
      pending->emplace_back(std::move(emit));
    } else {
      emit();
    }
  }

  /// `kept`, or under selective recompute what `again` computes in its place.
  template <class Again>
  [[nodiscard]] Tensor kept_or_recomputed(const Tensor& kept, Again again) const {
    if (config.recompute != Recompute::selective) return kept;
    const Phase phase = std::exchange(builder.label.phase, Phase::recompute);
    const Tensor result = again();
    builder.label.phase = phase;
    return result;
  }

  /// This rank's, in a microbatch.
  [[nodiscard]] std::int64_t tokens() const { return config.rank_tokens(); }
  [[nodiscard]] SequenceShard sequence() const { return {config.seq, mesh.context()}; }
  /// Of the microbatch that is being recorded. Without context parallelism it is one run.
  [[nodiscard]] std::vector<TokenRun> token_runs() const;
  /// Elements of the residual stream: [tokens, width], or under sequence parallelism
  /// [tokens / tp, width].
  [[nodiscard]] std::int64_t residual_count() const;
  [[nodiscard]] Tensor activation(std::int64_t count) const;

  /// From the residual stream to all the tokens. The gradient of `reduce`.
  [[nodiscard]] Tensor gather(const Tensor& x) const;
  /// The same for an operand of weight gradients, which goes with them in the schedule. Gathering
  /// again is what lets sequence parallelism keep only its own tokens.
  [[nodiscard]] Tensor gather_for_weight_gradient(const Tensor& x) const;
  /// From each rank's partial sum over all the tokens to the residual stream. The gradient of
  /// `gather`.
  [[nodiscard]] Tensor reduce(const Tensor& x) const;

  /// Whether the matmuls of such a matrix are in fp8: those of the blocks, but not of a router.
  [[nodiscard]] bool in_fp8(Role role, int layer, std::int64_t outputs, std::int64_t inputs) const;

  /// factor · x, in a new tensor unless the factor is 1.
  [[nodiscard]] Tensor scaled(const Tensor& x, double factor) const;

  /// Sums the rows of `x` into a vector's gradient, if there is such a vector and it trains.
  void sum_into_gradient(const Tensor& x, Role role, int layer) const;
};

}  // namespace parorch
