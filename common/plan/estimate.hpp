// A layout's time and memory in any stack, in closed form. It is the prediction for the stacks
// whose programs parorch does not build, and chooses which layouts of its own engine are simulated.
#pragma once

#include <algorithm>
#include <map>

#include "common/plan/layer_work.hpp"
#include "common/plan/predict.hpp"

namespace parorch {

/// Our own engine's arena is seldom smaller than its estimate by more than this part.
inline constexpr double kEstimatedMemoryError = 0.15;

struct Estimate {
  CauseTimes time;  ///< Means over the stages, which add up to the step.
  std::vector<StageMemory> stages;

  [[nodiscard]] const StageMemory& fullest() const {
    return *std::ranges::max_element(stages, {}, &StageMemory::arena_bytes);
  }
};

/// It remembers the shapes that it has seen, so each thread needs its own.
class Estimator {
 public:
  /// For layouts of one stack, sequence length, type and number of ranks on a node, as `config`
  /// has.
  Estimator(const Config& config, const ModelSpec& model, const Hardware& hardware);

  [[nodiscard]] Estimate estimate(const Config& config);

  /// The most layers that a stage has.
  [[nodiscard]] int stage_layers(const Config& config);

 private:
  /// For each stage, the kind of each of its layers, as runs of one kind.
  using Stages = std::vector<std::vector<std::pair<int, int>>>;

  const Stages& stages_of(const Config& config);

  const ModelSpec& model_;
  const Hardware& hardware_;
  Stack stack_;
  int node_size_;
  CostModel costs_;
  std::vector<LayerShape> kinds_;
  std::vector<int> kind_of_;  ///< By entry of the model's pattern.
  Parameters embedding_, head_;
  std::map<std::pair<int, int>, Stages> stages_;  ///< By pp and virtual stages.
};

/// With its verdict on the memory.
Prediction prediction_of(const Estimate& estimate, const Config& config, const Hardware& hardware);

/// In the config's stack: simulated for parorch's own engine, and else estimated.
Prediction predict_in_stack(const Config& config, const ModelSpec& model, const Hardware& hardware);

}  // namespace parorch
