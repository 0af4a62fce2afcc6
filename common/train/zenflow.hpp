// ZenFlow. The host has the state of every matrix, and the device a compact copy of the kept
// columns', which it updates at every step. The device also sums the gradients, so nothing crosses
// to the host until a window closes. The host then updates whole rows, which vectorises. What it
// makes of the kept columns is never used: the device writes over their weights, and their state
// comes back before the next selection.
#pragma once

#include <string>
#include <vector>

#include "common/train/offload.hpp"

namespace parorch {

class ZenFlow final : public Offloader {
 public:
  ZenFlow(Builder& builder, const Config& config, const Mesh& mesh)
      : Offloader(builder, config), mesh_(mesh) {}

  Range add(const Bucket& bucket, const Shard& shard, Range matrices) override;
  void adopt(ParameterSlice& slice, Range elements) override;
  void gradient_final(int bucket) override;
  void update(int bucket, const Tensor& total_squares) override;
  void finish() override;

 private:
  /// This rank's elements of one block of a matrix.
  struct MatrixBlock {
    Range elements;
    MatrixSlice strip;
    Tensor state;  ///< Absent if the matrix keeps no column.
  };
  /// A whole tensor of the model, of which the rank may hold any number of blocks.
  struct Matrix {
    std::string name;
    Range scored;             ///< All its columns, in the bucket's scores.
    Range own;                ///< The rank's columns, in the bucket's `kept`.
    std::int64_t column = 0;  ///< The first of those, in the whole matrix.
    std::int64_t keep = 0;
    bool scored_here = true;  ///< Not if another rank scores the same gradient.
    Tensor columns;
    std::vector<MatrixBlock> blocks;
  };
  struct State {
    HostPart host;
    Tensor grad, sum;
    Tensor kept, updates, corrections;
    bool sharded = false;
    std::vector<Matrix> matrices;
  };

  [[nodiscard]] std::vector<Matrix> matrices_of(const Bucket& bucket) const;
  [[nodiscard]] static op::KeptAdamW placing(const State& state, const Matrix& matrix,
                                             const MatrixBlock& block);
  Tensor score(const State& state);
  std::vector<Op> moves(const State& state, bool back);
  void update_on_host(const State& state, StepKinds when, int steps, bool late);

  const Mesh& mesh_;
  std::vector<State> states_;
  // Selections are rare, so all blocks take turns in these two on the host.
  Tensor moving_columns_, moving_state_;
  std::int64_t most_slots_ = 0;
  std::int64_t most_state_ = 0;
};

}  // namespace parorch
