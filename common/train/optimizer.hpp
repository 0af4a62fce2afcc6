// AdamW over a rank's shards, with the gradient norm and clipping.
#pragma once

#include <memory>
#include <vector>

#include "common/config/config.hpp"
#include "common/program/builder.hpp"
#include "common/train/deferred_updates.hpp"
#include "common/train/offload.hpp"

namespace parorch {

class Optimizer {
 public:
  Optimizer(Builder& builder, const Config& config, const Mesh& mesh);

  /// Allocates the next bucket's states, and adds its slices and initial values to the program.
  /// A frozen bucket has no states.
  void add(const Bucket& bucket, const Shard& shard);

  /// For updates that the last step has left to this one. Each bucket that trains is expected once,
  /// in the order of their first use; see DeferredUpdates.
  void expect(int bucket);
  void before_use(int bucket);
  std::optional<op::AdamW> update_beside(const op::Matmul& matmul);

  /// The update of some of a bucket's elements, for the caller to emit as soon as their gradient is
  /// the whole batch's. With clipping, the caller emits only its sum of squares. Not with offload.
  op::AdamW take_update(int bucket, Range elements);

  /// The bucket's gradient is the whole batch's. Without clipping its update starts at once.
  void gradient_final(int bucket);

  /// Sums the loss and the norm over all ranks, then makes or defers the updates that waited for
  /// it. The program's totals[0] must hold this rank's share of the loss.
  void finish();

 private:
  struct Update {
    op::AdamW whole;  ///< Its states leave out the offloaded elements.
    Range offloaded;
    std::vector<Range> taken;
  };

  [[nodiscard]] op::AdamW update_of(int bucket, Range elements) const;
  [[nodiscard]] op::AdamW clipped_update_of(int bucket, Range elements) const;
  Tensor take_squares(std::int64_t elements);
  void add_slices(const Bucket& bucket, const Shard& shard);
  void offload_gradient(int bucket);

  Builder& builder_;
  const Config& config_;
  const Mesh& mesh_;
  std::unique_ptr<Offloader> offloader_;  ///< Null without offload.
  std::vector<Update> updates_;           ///< By bucket.
  std::optional<DeferredUpdates> deferred_;
  int trailing_ = -1;
  Tensor squares_;
  std::int64_t most_squares_ = 0;
  std::int64_t used_squares_ = 0;
};

}  // namespace parorch
