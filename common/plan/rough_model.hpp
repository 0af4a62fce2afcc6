// Rough figures by which to put layouts in order before any program is built. None is ever shown.
#pragma once

#include "common/analysis/cost.hpp"
#include "common/config/config.hpp"
#include "common/model/spec.hpp"

namespace parorch {

/// Counts the model once, since there may be tens of thousands of layouts.
class RoughModel {
 public:
  explicit RoughModel(const ModelSpec& model);

  /// The weights, their state and the saved activations of an average stage: a little under the
  /// largest arena.
  [[nodiscard]] std::int64_t arena_bytes(const Config& config) const;

  [[nodiscard]] double step_ms(const Config& config, const Hardware& hardware) const;

  /// The layers of an average stage.
  [[nodiscard]] int stage_layers(const Config& config) const;

  /// Of one rank of each stage together, which is what predicting the layout costs.
  [[nodiscard]] std::int64_t instructions(const Config& config) const;

 private:
  /// A rank's parameters, before ZeRO, that the same `holders` ranks have, `stride` ranks apart.
  /// Under hybrid sharding those are one ZeRO group.
  struct Replicated {
    double parameters = 0, trainable = 0;
    int holders = 1, stride = 1;
  };

  /// The dense ones, then the routed experts'.
  [[nodiscard]] std::array<Replicated, 2> replicated(const Config& config) const;
  /// The rows that a microbatch's messages to the experts have room for.
  [[nodiscard]] double expert_rows(const Config& config) const;
  /// Of one layer and microbatch: the elements that its experts keep for the backward pass.
  [[nodiscard]] double expert_activations(const Config& config) const;
  /// Likewise the time that takes the tokens to their experts and back, in all passes.
  [[nodiscard]] double dispatch_ms(const Config& config, const CostModel& costs, int node) const;

  /// The share of the layers that are recomputed in full.
  [[nodiscard]] double recomputed(const Config& config) const;
  /// Of a microbatch in all layers and passes, with what the ring of context-parallel ranks adds.
  [[nodiscard]] double attention_ms(const Config& config, const Hardware& hardware,
                                    const CostModel& costs) const;

  int layers_, width_;
  /// Each kind of attention, and how many layers have it.
  std::vector<std::pair<AttentionSpec, int>> attentions_;
  int expert_layers_ = 0;
  ExpertsSpec experts_;
  double parameters_, expert_parameters_, active_parameters_, trainable_parameters_;
  bool experts_train_;
  double inner_ = 0;      ///< The mean of inner_activations, without the routed experts'.
  double activated_ = 0;  ///< Of those, the results of activation functions.
};

}  // namespace parorch
