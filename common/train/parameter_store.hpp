// Hands the model its weights and takes its gradients. All of ZeRO is in here:
//
//   stage  weights                        gradients
//   0      whole                          whole; all-reduced after the last microbatch
//   1      whole; gathered once a step    whole; reduce-scattered after the last microbatch
//   2      whole; gathered once a step    a shard; reduce-scattered after every microbatch
//   3      a shard; gathered for each use a shard; reduce-scattered after every microbatch
//
// Under hybrid sharding, the replicas of a shard all-reduce its gradient once a step.
// Gathers run one bucket ahead of the computation, and reductions one bucket behind it. With
// offload, a gradient is on the device only from its first contribution until the optimizer has
// taken it. A frozen bucket has only weights.
#pragma once

#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "common/program/builder.hpp"
#include "common/train/bucket.hpp"
#include "common/train/optimizer.hpp"

namespace parorch {

/// Where a gradient goes; with `accumulate`, it is added to what is there.
struct Gradient {
  Tensor tensor;
  bool accumulate = false;
};

class ParameterStore {
 public:
  ParameterStore(Builder& builder, const Config& config, const Mesh& mesh,
                 std::vector<Bucket> buckets);

  [[nodiscard]] int unit_of(Role role, int layer) const;

  /// Announces, before the first `acquire`, the units that the step will acquire, in order.
  void expect(int unit);
  /// Makes the unit's weights available until the next one is acquired.
  void acquire(int unit);

  /// Null if the model has none.
  [[nodiscard]] const Parameter* parameter(Role role, int layer,
                                           Adapter adapter = Adapter::none) const;
  [[nodiscard]] bool trains(Role role, int layer = kNoLayer) const;
  /// Absent if the model has no such parameter.
  [[nodiscard]] Tensor weight(Role role, int layer = kNoLayer,
                              Adapter adapter = Adapter::none) const;
  Gradient gradient(Role role, int layer = kNoLayer, Adapter adapter = Adapter::none);
  /// Emits a matmul into a matrix's gradient, on the gradient stream. If nothing else needs that
  /// gradient first, the matrix's update is paired with it, or under clipping its sum of squares.
  void multiply_into_gradient(op::Matmul matmul, Role role, int layer, Adapter adapter);
  /// The same for the experts' matrices, with which the sum of squares is paired.
  void multiply_into_gradient(op::GroupedMatmul matmul, Role role, int layer);

  /// A piece of the last step's update, of weights that are not in use, to pair with the matmul.
  std::optional<op::AdamW> update_beside(const op::Matmul& matmul) {
    return optimizer_.update_beside(matmul);
  }

  /// This rank has added one microbatch to all the unit's gradients.
  void gradients_ready(int unit);

  /// Ends the reductions and updates every weight.
  void finish();

 private:
  struct State {
    Bucket bucket;
    Shard shard;
    Tensor weights, grads;  ///< Of the whole bucket, while it is here.
    int stage = 0;          ///< ZeRO's, or 0 if no other rank has the bucket.
    bool gathered = false;
    bool expected = false;
    std::vector<bool> written;  ///< By entry, since `grads` was last reduced.
    int microbatches = 0;
  };
  struct Reduction {
    int bucket;
    int instruction;
    Tensor addend;  ///< A later microbatch's share, still to be added to the shard's gradient.
    bool last;
  };

  void allocate(Bucket bucket);
  void gather(int unit);
  void release(int unit);
  /// The update of a matrix whose gradient `target` is about to be the whole batch's, if that needs
  /// no other rank and no host.
  std::optional<op::AdamW> take_final_update(const Tensor& target, Role role, int layer);
  void open_gradients(State& state);
  void complete_gradients(State& state);
  Reduction reduce(int bucket);
  void settle();

  Builder& builder_;
  const Config& config_;
  const Mesh& mesh_;
  Optimizer optimizer_;
  std::vector<State> states_;
  std::map<std::tuple<int, Role, Adapter>, std::pair<int, int>> places_;  ///< To bucket and entry.
  std::vector<std::vector<int>> units_;                                   ///< Their buckets.
  std::vector<int> uses_;
  std::size_t next_use_ = 0;
  std::vector<Reduction> in_flight_;
};

}  // namespace parorch
