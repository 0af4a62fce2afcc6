// The operations of linear layers, activations, norms, the embedding and the loss.
#pragma once

#include <cstdint>
#include <string_view>

#include "common/base/activation.hpp"
#include "common/program/tensor.hpp"

namespace parorch::op {

// ---- Matmuls and element-wise work

/// Of a matmul in fp8: what its operands' Quantize wrote, by both of which the product is
/// multiplied.
struct Scales {
  Tensor a, b;
};

/// out[m, n] = a[m, k] · b[k, n] + bias[n] + addend[m, n]. A transposed operand is stored [k, m] or
/// [n, k]. `addend` may be `out`. With `gelu`, that tensor also gets tanh-GELU(out). In
/// fp8, only `b` is transposed.
struct Matmul {
  static constexpr std::string_view kName = "matmul";
  Tensor a, b, bias, addend, out, gelu;
  std::int64_t m = 0, n = 0, k = 0;
  bool transpose_a = false, transpose_b = false;
  Scales scales;
  void operands(auto read, auto write) const {
    read(a, b, bias, addend, scales.a, scales.b), write(out, gelu);
  }
};

/// out = scale · (a + bias) + b, where `b` and `bias` are optional and the bias is
/// repeated over the rows. `out` may be `a` or `b`.
struct Add {
  static constexpr std::string_view kName = "add";
  Tensor a, b, bias, out;
  float scale = 1;
  void operands(auto read, auto write) const { read(a, b, bias), write(out); }
};

/// to[rows, columns] = scale · from, added to `to` if `accumulate`. The rows of each start a stride
/// apart. The two may differ in type, or be the same tensor. A plain copy keeps an int32's bits.
struct CopyMatrix {
  static constexpr std::string_view kName = "copy-matrix";
  Tensor from, to;
  std::int64_t rows = 0, columns = 0, from_stride = 0, to_stride = 0;
  float scale = 1;
  bool accumulate = false;
  void operands(auto read, auto write) const { read(from), write(to); }
};

struct Zero {
  static constexpr std::string_view kName = "zero";
  Tensor out;
  void operands(auto /*read*/, auto write) const { write(out); }
};

/// out[columns] = the sum of the rows of x[rows, columns], added to `out` if `accumulate`.
struct ColumnSum {
  static constexpr std::string_view kName = "column-sum";
  Tensor x, out;
  bool accumulate = false;
  void operands(auto read, auto write) const { read(x), write(out); }
};

/// out[0] = scale · the sum of x, all fp32.
struct Sum {
  static constexpr std::string_view kName = "sum";
  Tensor x, out;
  float scale = 1;
  void operands(auto read, auto write) const { read(x), write(out); }
};

/// grad[rows, columns] *= GELU'(x). The rows of the fp32 partial[any, columns] sum to the column
/// sums of the new grad; a back end spreads them as it likes, and writes every row.
struct GeluBackward {
  static constexpr std::string_view kName = "gelu-backward";
  /// With a row of `partial` for so many of `grad`, a back end may fuse it with its matmul.
  static constexpr int kRowsToASum = 32;
  Tensor x, grad, partial;
  std::int64_t columns = 0;
  void operands(auto read, auto write) const { read(x), write(grad, partial); }
};

/// Rows sorted by expert. Expert e has those from the int32 offsets[e] to offsets[e + 1], a
/// multiple of kExpertRowMultiple of which the last may be padding. Operations leave later rows
/// alone.
struct ExpertRows {
  Tensor offsets;
  std::int64_t expected =
      0;  ///< How many there are if the experts' loads are even; for the planner.
  [[nodiscard]] PARORCH_PORTABLE int experts() const { return static_cast<int>(offsets.count - 1); }
  /// The one element that says how many rows there are; absent if `offsets` is.
  [[nodiscard]] Tensor end() const { return offsets.slice(offsets.count - 1, 1); }
};
inline constexpr int kExpertRowMultiple = 64;

/// out[rows, columns] = function(x), or if `gated` function(gate) · up, where a row of
/// x[rows, 2 · columns] is gate then up.
struct Activate {
  static constexpr std::string_view kName = "activation";
  Tensor x, out;
  std::int64_t columns = 0;
  Activation function = Activation::silu;
  bool gated = true;
  ExpertRows rows;  ///< Optional.
  void operands(auto read, auto write) const { read(x, rows.offsets), write(out); }
  [[nodiscard]] std::string_view name() const {
    return gated && function == Activation::silu ? "swiglu" : kName;
  }
};

/// Replaces x with its gradient.
struct ActivateBackward {
  static constexpr std::string_view kName = "activation-backward";
  Tensor grad_out, x;
  std::int64_t columns = 0;
  Activation function = Activation::silu;
  bool gated = true;
  ExpertRows rows;  ///< Optional.
  void operands(auto read, auto write) const { read(grad_out, rows.offsets), write(x); }
  [[nodiscard]] std::string_view name() const {
    return gated && function == Activation::silu ? "swiglu-backward" : kName;
  }
};

/// Casts s · x[rows, columns] to the fp8 out[rows, columns] and transposed[columns, rows], either
/// of which may be absent, and writes 1 / s to the fp32 scale[0]. s is `fp8_scale` of x's largest
/// magnitude, or a power of two near it under which nothing overflows. A back end may keep what it
/// needs to guess s in the fp32 `history`, which starts as zeros.
struct Quantize {
  static constexpr std::string_view kName = "quantize";
  static constexpr int kHistory = 3;
  Tensor x, out, transposed, scale, history;
  std::int64_t columns = 0;
  ExpertRows rows;  ///< Optional.
  void operands(auto read, auto write) const {
    read(x, rows.offsets), write(out, transposed, scale, history);
  }
  [[nodiscard]] DType type() const { return out ? out.type : transposed.type; }
};

// ---- Normalisation

/// LayerNorm of each row of x[rows, weight.count], or RMSNorm if `bias` is absent. The fp32
/// stats[rows, 2] get the mean (0 for RMSNorm) and the reciprocal standard deviation. It scales by
/// weight + weight_offset, and then adds the optional `residual`.
struct Norm {
  static constexpr std::string_view kName = "norm";
  Tensor x, weight, bias, out, stats;
  float eps = 0;
  float weight_offset = 0;
  Tensor residual;
  void operands(auto read, auto write) const { read(x, weight, bias, residual), write(out, stats); }
};

/// grad_x = the norm's gradient + the optional grad_residual. The fp32 partial[any, sums, columns]
/// sums over its first axis, as GeluBackward's does, to the first `sums` of: the weight's gradient,
/// the bias's, and the column sums of grad_residual (the gradient of the branch's output bias).
struct NormBackward {
  static constexpr std::string_view kName = "norm-backward";
  Tensor grad_out, x, weight, stats, grad_residual, grad_x, partial;
  int sums = 1;
  bool rms = false;
  float weight_offset = 0;
  void operands(auto read, auto write) const {
    read(grad_out, x, weight, stats, grad_residual), write(grad_x, partial);
  }
};

// ---- Vocabulary. `vocab` is the ids that this rank holds, from row or column 0; it may be empty.

/// out[r] = table[ids[r] - vocab.begin], or 0 for another rank's id, + positions[r % seq] if given.
struct Embed {
  static constexpr std::string_view kName = "embed";
  Tensor ids, table, positions, out;
  Range vocab;
  int seq = 0;
  void operands(auto read, auto write) const { read(ids, table, positions), write(out); }
};

/// Adds grad_out[r] to grad_table[ids[r] - vocab.begin] for this rank's ids.
struct EmbedBackward {
  static constexpr std::string_view kName = "embed-backward";
  Tensor ids, grad_out, grad_table;
  Range vocab;
  void operands(auto read, auto write) const { read(ids, grad_out), write(grad_table); }
};

/// For each row of logits[targets.count, padded columns], the fp32 stats[rows, 3] get the maximum
/// (-inf if `vocab` is empty), the sum of exp(logit - maximum), and the target's logit or 0.
/// With a `soft_cap`, here and in CrossEntropy, a logit x counts as soft_cap · tanh(x / soft_cap).
struct LogitStats {
  static constexpr std::string_view kName = "logit-stats";
  Tensor logits, targets, stats;
  Range vocab;
  float soft_cap = 0;
  void operands(auto read, auto write) const { read(logits, targets), write(stats); }
};

/// Writes each row's fp32 loss, and replaces the logits with scale · (softmax - one-hot), 0 in the
/// padding. stats[ranks, rows, 3] is every rank's LogitStats; absent if the vocabulary is whole.
/// A row with a negative target gets 0 throughout. With the int32 `counted`, the losses and `scale`
/// are divided by counted[0].
struct CrossEntropy {
  static constexpr std::string_view kName = "cross-entropy";
  Tensor logits, targets, stats, losses;
  Range vocab;
  float scale = 1;
  Tensor counted;
  float soft_cap = 0;
  void operands(auto read, auto write) const {
    read(targets, stats, counted), write(logits, losses);
  }
};

}  // namespace parorch::op
