// The operations of a mixture of experts. All counts stay on the device, so that one CUDA graph
// serves any routing. A choice is one of a token's `top_k` experts.
#pragma once

#include "common/program/ops/layers.hpp"

namespace parorch::op {

/// As in ExpertsSpec.
struct RouterRule {
  int experts = 0, top_k = 0, groups = 1, top_groups = 1;
  bool sigmoid = false, normalize = false;
  float scale = 1;
};

/// Adds the optional `bias` to the fp32 logits[tokens, experts], and writes the int32
/// choices[tokens, top_k] and their fp32 weights `gates`. Of equal scores the earlier wins. With a
/// `first_choice` of 0 or more, the choices go round the experts from that one on, whatever the
/// scores.
struct Route {
  static constexpr std::string_view kName = "route";
  Tensor bias, selection_bias, logits, choices, gates;
  RouterRule rule;
  int first_choice = -1;
  void operands(auto read, auto write) const {
    read(bias, selection_bias), write(logits, choices, gates);
  }
  [[nodiscard]] PARORCH_PORTABLE int first_choice_of(std::int64_t token) const {
    return first_choice < 0 ? -1
                            : static_cast<int>((first_choice + token * rule.top_k) % rule.experts);
  }
};

/// With the fp32 counts[experts], also the gradient of the load-balancing loss: balance_weight ·
/// the sum over tokens and experts of the expert's count times its share of the token's scores.
struct RouteBackward {
  static constexpr std::string_view kName = "route-backward";
  Tensor logits, choices, grad_gates, counts, grad_logits;
  RouterRule rule;
  float balance_weight = 0;
  void operands(auto read, auto write) const {
    read(logits, choices, grad_gates, counts), write(grad_logits);
  }
};

/// Gives each of the int32 `choices` a row, in slots[choices.count], or -1 if the choice is
/// negative or its expert has had `capacity` already. The rows are in equal parts of `per_part`
/// experts each. In a part, the experts follow each other, and each has its choices in order. The
/// int32 row_experts[rows] get the expert's number within its part, or -1. With `offsets` there is
/// one part, laid out as ExpertRows. The fp32 counts[2, experts] get how many chose each, and how
/// many of them it dropped.
struct SortTokens {
  static constexpr std::string_view kName = "sort-tokens";
  Tensor choices, slots, row_experts, offsets, counts;
  int per_part = 0, capacity = 0;
  void operands(auto read, auto write) const {
    read(choices), write(slots, row_experts, offsets, counts);
  }
  [[nodiscard]] PARORCH_PORTABLE int experts() const { return static_cast<int>(counts.count / 2); }
  [[nodiscard]] PARORCH_PORTABLE int rows_a_part() const {
    return static_cast<int>(row_experts.count / (experts() / per_part));
  }
  /// The rows of an expert that so many chose.
  [[nodiscard]] PARORCH_PORTABLE int rows_for(int chosen) const {
    const int multiple = offsets.count > 0 ? kExpertRowMultiple : 1;
    return ((chosen < capacity ? chosen : capacity) + multiple - 1) / multiple * multiple;
  }
};

/// out[slots[t, j]] = gates[t, j] · x[t], for x[tokens, columns]. Without `slots` each token is its
/// own row, and without `gates` they are 1. With `rows` and `row_experts`, their padding is zeroed.
/// With `outputs`, it is Unpermute's gradient, and the fp32 grad_gates[t, j] get x[t] ·
/// outputs[slots[t, j]], or 0.
struct Permute {
  static constexpr std::string_view kName = "permute";
  Tensor x, slots, gates, out;
  std::int64_t columns = 0;
  ExpertRows rows;
  Tensor row_experts, outputs, grad_gates;
  void operands(auto read, auto write) const {
    read(x, slots, gates, rows.offsets, row_experts, outputs), write(out, grad_gates);
  }
  [[nodiscard]] int top_k() const {
    return slots ? static_cast<int>(slots.count * columns / x.count) : 1;
  }
};

/// out[t] = the optional addend[t] + the sum over j of gates[t, j] · rows[slots[t, j]], with
/// `slots` and `gates` as in Permute. `addend` may be `out`.
struct Unpermute {
  static constexpr std::string_view kName = "unpermute";
  Tensor rows, slots, gates, addend, out;
  std::int64_t columns = 0;
  void operands(auto read, auto write) const { read(rows, slots, gates, addend), write(out); }
  [[nodiscard]] int top_k() const {
    return slots ? static_cast<int>(slots.count * columns / out.count) : 1;
  }
};

/// One matmul for each expert e, over its `rows`:
/// - forward: out[rows, outputs] = a[rows, inputs] · b[e][outputs, inputs]ᵀ + the optional bias[e]
/// - input_gradient: out[rows, inputs] = a[rows, outputs] · b[e][outputs, inputs]
/// - weight_gradient: out[e][outputs, inputs] (+)= a[rows, outputs]ᵀ · b[rows, inputs]
///
/// In fp8 an operand's rows run along the sum, so the input gradient's `b` and both of the weight
/// gradient's operands are stored transposed, each as one matrix of all the experts.
struct GroupedMatmul {
  static constexpr std::string_view kName = "grouped-matmul";
  enum class Pass : std::uint8_t { forward, input_gradient, weight_gradient };
  Pass pass = Pass::forward;
  Tensor a, b, out;
  ExpertRows rows;
  int outputs = 0, inputs = 0;
  Tensor bias;
  bool accumulate = false;
  Scales scales;
  void operands(auto read, auto write) const {
    read(a, b, bias, rows.offsets, scales.a, scales.b), write(out);
  }
};

/// out[e] = the sum of expert e's rows of x, added to `out` if `accumulate`.
struct GroupedColumnSum {
  static constexpr std::string_view kName = "grouped-column-sum";
  Tensor x, out;
  ExpertRows rows;
  bool accumulate = false;
  void operands(auto read, auto write) const { read(x, rows.offsets), write(out); }
};

}  // namespace parorch::op
