// What one layer, or the head, costs one rank for one microbatch in a stack. It follows from the
// parameter inventory in closed form, so that it takes microseconds at any size.
#pragma once

#include "common/analysis/cost.hpp"
#include "common/config/stack.hpp"
#include "common/model/inventory.hpp"
#include "common/plan/causes.hpp"

namespace parorch {

/// Counts, of which `trainable` is a part.
struct Parameters {
  double all = 0, trainable = 0;

  void add(const Parameters& other, double times) {
    all += times * other.all;
    trainable += times * other.trainable;
  }
};

/// One kind of layer, before it is split among ranks.
struct LayerShape {
  struct Matrix {
    std::int64_t outputs = 0, inputs = 0;  ///< Of one expert, if it is theirs.
    Split split = Split::none;
    bool of_experts = false, trains = false;
  };

  LayerShape(const ModelSpec& model, int layer);

  LayerSpec spec;
  std::vector<Matrix> matrices;
  Parameters split, replicated, experts;  ///< By what tensor parallelism does with them.
  double inner_activations = 0;           ///< Without the routed experts'.
};

struct Work {
  CauseTimes forward, backward;
  double host_ms = 0;
  double kept_bytes = 0;  ///< From its forward to its backward pass.
};

struct LayerWork {
  Work plain;                     ///< With the config's selective recompute, if it has that.
  Work recomputed;                ///< In full.
  double weight_gradient_ms = 0;  ///< Of the backward pass.
  double working_bytes = 0;       ///< That its backward pass takes, beyond what is kept.
  Parameters dense, experts;      ///< On this rank, before ZeRO.
};

struct HeadWork {
  Work work;
  double logit_bytes = 0;  ///< At the loss's peak.
};

class WorkModel {
 public:
  WorkModel(const Config& config, const ModelSpec& model, const Stack& stack,
            const Hardware& hardware, CostModel& costs, int node_size);

  [[nodiscard]] LayerWork layer(const LayerShape& shape) const;
  [[nodiscard]] HeadWork head() const;
  /// Of the residual stream: what sequence parallelism gathers from the other ranks.
  [[nodiscard]] double gathered_bytes() const { return whole_bytes_ - residual_bytes_; }
  /// Of a pipeline's message between two stages.
  [[nodiscard]] double message_ms() const;
  /// Among `ranks` ranks that are `stride` apart.
  [[nodiscard]] double transfer_ms(Exchange exchange, int ranks, int stride, double bytes) const;
  /// The ranks that split each expert.
  [[nodiscard]] int expert_tp() const {
    return stack_.ep_takes_tp && config_.ep > 1 ? 1 : config_.tp;
  }

 private:
  struct Matmuls {
    double forward_ms = 0, input_gradient_ms = 0, weight_gradient_ms = 0;
  };

  [[nodiscard]] Matmuls matmuls(double rows, double outputs, double inputs, bool trains,
                                int experts = 1) const;
  [[nodiscard]] double kernel_ms(double bytes) const;
  [[nodiscard]] double routed_rows(const ExpertsSpec& experts) const;
  /// As a multiple of those: the rows that messages and buffers have room for.
  [[nodiscard]] double room_for_rows(const ExpertsSpec& experts) const;
  [[nodiscard]] double activation_bytes(const LayerSpec& spec) const;
  [[nodiscard]] double scores(const AttentionSpec& attention) const;
  [[nodiscard]] double fp8_speedup() const;
  /// Those of the weight gradients, which it also adds to the backward pass.
  double add_matmuls(const LayerShape& shape, Work& work) const;
  void add_attention(const AttentionSpec& attention, Work& work) const;
  void add_elementwise(const LayerSpec& spec, Work& work) const;
  void add_tensor_collectives(double all_reduces, Work& work) const;
  void add_dispatch(const ExpertsSpec& experts, Work& work) const;
  [[nodiscard]] double kept_bytes(const LayerShape& shape) const;
  void recompute_selectively(const LayerSpec& spec, Work& work) const;

  const Config& config_;
  const ModelSpec& model_;
  const Stack& stack_;
  const Hardware& hardware_;
  CostModel& costs_;
  int node_size_;
  double tokens_, element_bytes_;
  double whole_bytes_;     ///< Of the residual stream of all the rank's tokens,
  double residual_bytes_;  ///< and of those that sequence parallelism leaves it.
};

}  // namespace parorch
