// Under clipping no weight can be updated until the backward pass has ended, and then AdamW has
// nothing to run beside. So the next step makes the update, a piece with each matmul of its forward
// pass, ahead of the weights that it is about to use. The result is the same.
#pragma once

#include <deque>
#include <optional>

#include "common/config/config.hpp"
#include "common/program/builder.hpp"

namespace parorch {

/// A sharded update is short, and must be gathered. Pipeline stages would make theirs in turn, and
/// not at once.
bool defers_updates(const Config& config);

/// The update of the `elements` alone.
op::AdamW part_of(op::AdamW update, Range elements);

class DeferredUpdates {
 public:
  explicit DeferredUpdates(Builder& builder);

  /// A bucket's whole update. They are added in the order in which the step uses them.
  void add(int bucket, op::AdamW update);

  /// Emits all that is left of the updates up to this bucket's.
  void complete(int bucket);

  /// As much as the matmul hides, for the caller to pair with it.
  std::optional<op::AdamW> take_beside(const op::Matmul& matmul);

  /// Leaves this step's update to the next one, or to the program's `settle`.
  void finish();

 private:
  void emit_first();

  Builder& builder_;
  Tensor schedule_;  ///< The last step's, or zeros if its update has been made.
  std::deque<std::pair<int, op::AdamW>> left_;
};

}  // namespace parorch
