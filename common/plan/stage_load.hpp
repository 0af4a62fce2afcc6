// What one pipeline stage has to do and to hold, summed over its layers, and what follows from that
// for its time and its memory.
#pragma once

#include "common/plan/layer_work.hpp"
#include "common/plan/predict.hpp"

namespace parorch {

struct StageLoad {
  int index = 0;
  int layers = 0;
  Work work;                      ///< For one microbatch.
  double weight_gradient_ms = 0;  ///< Of that, what a zero-bubble schedule can put off.
  double working_bytes = 0;       ///< The most of any layer.
  double loss_bytes = 0;          ///< Only on the last stage.
  Parameters dense, experts;      ///< Of its layers, before ZeRO.
  Parameters embedding_and_head;  ///< Where it has them.
  Parameters largest_layer;       ///< Of those that ZeRO could shard.
};

struct LayoutContext {
  const Config& config;
  const Stack& stack;
  const Hardware& hardware;
  const CostModel& costs;
  const WorkModel& work;

  /// The ranks of a ZeRO group that hold the same experts.
  [[nodiscard]] int expert_holders() const {
    return std::max(1, config.shard_group_size() * (config.tp / work.expert_tp()) / config.ep);
  }
};

struct StageTime {
  CauseTimes microbatch;  ///< Each takes this long.
  CauseTimes once;        ///< Before the first microbatch and after the last.
};

StageTime stage_time(const StageLoad& load, const LayoutContext& layout);

StageMemory stage_memory(const StageLoad& load, const LayoutContext& layout);

}  // namespace parorch
