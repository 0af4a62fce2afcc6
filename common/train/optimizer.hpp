// AdamW over a rank's shards, with the gradient norm and clipping.
#pragma once

#include <vector>

#include "common/config/config.hpp"
#include "common/program/builder.hpp"
#include "common/train/bucket.hpp"

namespace parorch {

/// The elements `window` of a bucket, which this rank updates.
struct Shard {
  Range window;
  Tensor weight, grad;
};

class Optimizer {
 public:
  Optimizer(Builder& builder, const Config& config, const Mesh& mesh);

  /// Allocates the next bucket's states, and adds its pieces and initial values to the program.
  void add(const Bucket& bucket, const Shard& shard);

  /// The bucket's gradient is the whole batch's. Without clipping its update starts at once.
  void gradient_final(int bucket);

  /// Sums the loss and the norm over all ranks, then makes the updates that waited for the norm.
  /// The program's totals[0] must hold this rank's share of the loss.
  void finish();

 private:
  void add_pieces(const Bucket& bucket, const Shard& shard, const Tensor& remainder);
  /// The place of a bucket's partial sums of squares.
  Tensor squares_of(int bucket);

  Builder& builder_;
  const Config& config_;
  const Mesh& mesh_;
  std::vector<op::AdamW> updates_;
  std::vector<std::int64_t> first_square_ = {0};
  Tensor squares_;
};

}  // namespace parorch
