// Every operation of a training step. Each is a plain struct that lists its operands in
// `operands(read, write)`; an operand changed in place counts as written. Arithmetic is fp32
// whatever the storage type, and the same inputs give the same bits, which keeps replicas equal.
#pragma once

#include <cstdint>
#include <string_view>
#include <variant>

#include "common/program/tensor.hpp"

namespace parorch {

/// The ranks that a collective spans. `embedding` is the first and last pipeline stage.
enum class Group : std::uint8_t { data, tensor, pipeline, embedding };
inline constexpr int kGroups = 4;

namespace op {

// ---- Matmuls and element-wise work

/// out[m, n] = a[m, k] · b[k, n] + bias[n] + addend[m, n]. A transposed operand is stored [k, m] or
/// [n, k]. `addend` may be `out`. With `gelu`, that tensor also gets tanh-GELU(out).
struct Matmul {
  static constexpr std::string_view kName = "matmul";
  Tensor a, b, bias, addend, out, gelu;
  std::int64_t m = 0, n = 0, k = 0;
  bool transpose_a = false, transpose_b = false;
  void operands(auto read, auto write) const { read(a, b, bias, addend), write(out, gelu); }
};

/// out = a + b + bias, with the optional bias repeated over the rows. `out` may be `a` or `b`.
struct Add {
  static constexpr std::string_view kName = "add";
  Tensor a, b, bias, out;
  void operands(auto read, auto write) const { read(a, b, bias), write(out); }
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

/// out[rows, columns] = SiLU(gate) · up, where a row of x[rows, 2 · columns] is gate then up.
struct Swiglu {
  static constexpr std::string_view kName = "swiglu";
  Tensor x, out;
  std::int64_t columns = 0;
  void operands(auto read, auto write) const { read(x), write(out); }
};

/// Replaces x[rows, 2 · columns] with its gradient.
struct SwigluBackward {
  static constexpr std::string_view kName = "swiglu-backward";
  Tensor grad_out, x;
  std::int64_t columns = 0;
  void operands(auto read, auto write) const { read(grad_out), write(x); }
};

// ---- Normalisation

/// LayerNorm of each row of x[rows, weight.count], or RMSNorm if `bias` is absent. The fp32
/// stats[rows, 2] get the mean (0 for RMSNorm) and the reciprocal standard deviation.
struct Norm {
  static constexpr std::string_view kName = "norm";
  Tensor x, weight, bias, out, stats;
  float eps = 0;
  void operands(auto read, auto write) const { read(x, weight, bias), write(out, stats); }
};

/// grad_x = the norm's gradient + the optional grad_residual. The fp32 partial[any, sums, columns]
/// sums over its first axis, as GeluBackward's does, to the first `sums` of: the weight's gradient,
/// the bias's, and the column sums of grad_residual (the gradient of the branch's output bias).
struct NormBackward {
  static constexpr std::string_view kName = "norm-backward";
  Tensor grad_out, x, weight, stats, grad_residual, grad_x, partial;
  int sums = 1;
  bool rms = false;
  void operands(auto read, auto write) const {
    read(grad_out, x, weight, stats, grad_residual), write(grad_x, partial);
  }
};

// ---- Attention

/// A row of qkv[batch · seq, (heads + 2 · kv_heads) · head_dim] is all queries, keys, then values.
/// Query head h uses key-value head h / (heads / kv_heads).
struct AttentionShape {
  int batch = 0, seq = 0, heads = 0, kv_heads = 0, head_dim = 0;
  auto operator<=>(const AttentionShape&) const = default;
  [[nodiscard]] PARORCH_PORTABLE std::int64_t rows() const { return std::int64_t{batch} * seq; }
  [[nodiscard]] PARORCH_PORTABLE std::int64_t out_columns() const {
    return std::int64_t{heads} * head_dim;
  }
  [[nodiscard]] PARORCH_PORTABLE std::int64_t qkv_columns() const {
    return std::int64_t{heads + 2 * kv_heads} * head_dim;
  }
};

/// Turns the pair (i, i + head_dim / 2) of each query and key by the angle whose cosine and sine
/// are in the fp32 angles[seq, head_dim / 2, 2]. `inverse` turns back, which is the gradient.
struct Rotary {
  static constexpr std::string_view kName = "rotary";
  Tensor angles, qkv;
  AttentionShape shape;
  bool inverse = false;
  void operands(auto read, auto write) const { read(angles), write(qkv); }
};

/// Causal, scaled by 1 / sqrt(head_dim). The fp32 log_sums[batch, heads, seq] get the logarithm of
/// each softmax denominator.
struct Attention {
  static constexpr std::string_view kName = "attention";
  Tensor qkv, out, log_sums;
  AttentionShape shape;
  void operands(auto read, auto write) const { read(qkv), write(out, log_sums); }
};

/// `scratch` is fp32, with at least as many elements as `out` and `log_sums` together.
struct AttentionBackward {
  static constexpr std::string_view kName = "attention-backward";
  Tensor qkv, out, log_sums, grad_out, grad_qkv, scratch;
  AttentionShape shape;
  void operands(auto read, auto write) const {
    read(qkv, out, log_sums, grad_out), write(grad_qkv, scratch);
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
struct LogitStats {
  static constexpr std::string_view kName = "logit-stats";
  Tensor logits, targets, stats;
  Range vocab;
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
  void operands(auto read, auto write) const {
    read(targets, stats, counted), write(logits, losses);
  }
};

// ---- Parameters. A master weight is `weight` itself in fp32; in bf16 it is join_float of `weight`
// and the int16 `remainder`.

/// master[i] = mean + deviation · random_normal(key, placement.whole_index(i)); one of the two is
/// 0.
struct Initialize {
  static constexpr std::string_view kName = "initialize";
  Tensor weight, remainder;
  Placement placement;
  std::uint64_t key = 0;
  float mean = 0, deviation = 0;
  void operands(auto /*read*/, auto write) const { write(weight, remainder); }
};

inline constexpr std::int64_t kSquaresChunk = 8192;

/// The fp32 squares[c] = the sum of grad[i]² over the `counted` i in chunk c of kSquaresChunk.
struct SumSquares {
  static constexpr std::string_view kName = "sum-squares";
  Tensor grad, squares;
  Range counted;
  void operands(auto read, auto write) const { read(grad), write(squares); }
};

/// What changes from step to step, as the three fp32 elements of AdamW's `schedule`.
struct Schedule {
  float lr = 0;
  float mean_correction = 0;    ///< 1 / (1 - beta1^t)
  float square_correction = 0;  ///< 1 / (1 - beta2^t)
};

/// PyTorch's AdamW, with decay on the `decayed` elements. With `total_squares`, the gradient is
/// first scaled by min(1, clip / (sqrt(total_squares[0]) + 1e-6)). With `squares`, it also does
/// SumSquares' work. `grad` is left as it is.
struct AdamW {
  static constexpr std::string_view kName = "adamw";
  static constexpr double kBeta1 = 0.9, kBeta2 = 0.999, kEps = 1e-8;
  Tensor grad, schedule, total_squares, weight, remainder, mean, square, squares;
  Range decayed, counted;
  float weight_decay = 0, clip = 0;
  void operands(auto read, auto write) const {
    read(grad, schedule, total_squares), write(weight, remainder, mean, square, squares);
  }
};

/// What AdamW scales the gradient by; `total_squares` may be null.
PARORCH_PORTABLE float clip_factor(const float* total_squares, float clip) {
  return total_squares != nullptr ? fminf(1, clip / (sqrtf(*total_squares) + 1e-6F)) : 1;
}

/// AdamW on one weight, with `decay` for lr · weight_decay. Returns the new master.
PARORCH_PORTABLE float adamw_step(float master, float grad, float& mean, float& square, float lr,
                                  float mean_correction, float square_correction, float decay) {
  mean += static_cast<float>(1 - AdamW::kBeta1) * (grad - mean);
  square += static_cast<float>(1 - AdamW::kBeta2) * (grad * grad - square);
  const float root = sqrtf(square * square_correction) + static_cast<float>(AdamW::kEps);
  return master - (decay * master + lr * mean_correction * mean / root);
}

/// Adam's correction of a moment after so many updates.
PARORCH_PORTABLE float correction(double beta, double updates) {
  return static_cast<float>(1 / (1 - pow(beta, updates)));
}

// ---- ZenFlow. A list of `columns` is int32 slots, each 1 + a kept column, or 0 if it is unused.
// The kept columns' fp32 `state` is [3, strip.rows(), slots]: masters, means and squares. The fp32
// corrections[strip.width, 2] are each column's own two of a Schedule.

/// Adds to each of the fp32 scores[strip.width] the sum of |grad| in that column.
struct ScoreColumns {
  static constexpr std::string_view kName = "score-columns";
  Tensor grad, scores;
  MatrixSlice strip;
  void operands(auto read, auto write) const { read(grad), write(scores); }
};

/// The fp32 kept[j] = 1 if scores[first + j] is one of the `keep` highest, else 0. Of equal scores,
/// the earlier is the higher.
struct SelectColumns {
  static constexpr std::string_view kName = "select-columns";
  Tensor scores, kept;
  std::int64_t first = 0, keep = 0;
  void operands(auto read, auto write) const { read(scores), write(kept); }

  /// Whether column j is kept, given where the scores are.
  [[nodiscard]] PARORCH_PORTABLE bool keeps(const float* all, std::int64_t j) const {
    const float own = all[first + j];
    std::int64_t higher = 0;
    for (std::int64_t i = 0; i < scores.count; ++i)
      higher += (i < first + j ? all[i] >= own : all[i] > own) ? 1 : 0;
    return higher < keep;
  }
};

/// Lists the kept columns in order, as far as there are slots.
struct ListColumns {
  static constexpr std::string_view kName = "list-columns";
  Tensor kept, columns;
  void operands(auto read, auto write) const { read(kept), write(columns); }
};

/// Adds 1 to the fp32 `updates` of the kept columns, or else of the others, and sets their
/// corrections for that many.
struct CountUpdates {
  static constexpr std::string_view kName = "count-updates";
  Tensor kept, updates, corrections;
  bool of_kept = true;
  void operands(auto read, auto write) const { read(kept), write(updates, corrections); }

  /// One column's part, given where the operands are.
  PARORCH_PORTABLE void count(const float* is_kept, float* counts, float* pairs,
                              std::int64_t column) const {
    if ((is_kept[column] != 0) != of_kept) return;
    counts[column] += 1;
    pairs[2 * column] = correction(AdamW::kBeta1, counts[column]);
    pairs[2 * column + 1] = correction(AdamW::kBeta2, counts[column]);
  }
};

/// AdamW on the kept columns, whose new masters also go into `weight`. Without `grad`, only that.
struct KeptAdamW {
  static constexpr std::string_view kName = "kept-adamw";
  Tensor columns, state, weight, grad, schedule, corrections, total_squares;
  MatrixSlice strip;
  float weight_decay = 0, clip = 0;
  void operands(auto read, auto write) const {
    read(columns, grad, schedule, corrections, total_squares), write(state, weight);
  }
};

/// sum += grad, clipped as by AdamW.
struct Accumulate {
  static constexpr std::string_view kName = "accumulate";
  Tensor grad, total_squares, sum;
  float clip = 0;
  void operands(auto read, auto write) const { read(grad, total_squares), write(sum); }
};

// ---- The host. Its operations have all their operands there.

/// From the device to the host, or back.
struct Copy {
  static constexpr std::string_view kName = "copy";
  Tensor from, to;
  void operands(auto read, auto write) const { read(from), write(to); }
};

struct HostInitialize {
  static constexpr std::string_view kName = "host-initialize";
  Initialize values;
  void operands(auto read, auto write) const { values.operands(read, write); }
};

/// AdamW on scale · grad. With `corrections`, the elements are a strip from `first_column` on.
/// A `detached` one reads its scalars and ends at once; its work goes on, even into later steps,
/// and nothing may touch its other operands before an AwaitHost.
struct HostAdamW {
  static constexpr std::string_view kName = "host-adamw";
  Tensor grad, schedule, total_squares, corrections, weight, remainder, mean, square;
  Range decayed;
  std::int64_t first_column = 0;
  float weight_decay = 0, clip = 0, scale = 1;
  bool detached = false;
  void operands(auto read, auto write) const {
    read(grad, schedule, total_squares, corrections), write(weight, remainder, mean, square);
  }

  /// What it reads plus what it writes.
  [[nodiscard]] std::int64_t traffic_bytes() const {
    return grad.bytes() + 2 * (weight.bytes() + remainder.bytes() + mean.bytes() + square.bytes());
  }
};

/// Ends when no detached update of `weight`'s buffer is running, and so frees these operands.
struct AwaitHost {
  static constexpr std::string_view kName = "await-host";
  Tensor grad, corrections, weight;
  void operands(auto /*read*/, auto write) const { write(grad, corrections, weight); }
};

/// Takes the kept columns' `state` out of a strip's masters and moments, or puts it back.
struct MoveKept {
  static constexpr std::string_view kName = "move-kept";
  Tensor columns, state, weight, remainder, mean, square;
  MatrixSlice strip;
  bool back = false;
  void operands(auto read, auto write) const {
    read(columns), write(state, weight, remainder, mean, square);
  }
};

template <class T>
concept OnHost = std::is_same_v<T, HostInitialize> || std::is_same_v<T, HostAdamW> ||
    std::is_same_v<T, AwaitHost> || std::is_same_v<T, MoveKept>;

// ---- Communication. Reductions sum. A `part` is whole.count / group size long, and may be this
// rank's own part of `whole`. A `peer` is an index into the group.

struct AllReduce {
  static constexpr std::string_view kName = "all-reduce";
  Group group = Group::data;
  Tensor data;
  void operands(auto /*read*/, auto write) const { write(data); }
};

struct AllGather {
  static constexpr std::string_view kName = "all-gather";
  Group group = Group::data;
  Tensor part, whole;
  void operands(auto read, auto write) const { read(part), write(whole); }
};

/// Leaves the rest of `whole` as it is.
struct ReduceScatter {
  static constexpr std::string_view kName = "reduce-scatter";
  Group group = Group::data;
  Tensor whole, part;
  void operands(auto read, auto write) const { read(whole), write(part); }
};

/// May block until the peer reaches its Receive. `tag` names the message for the deadlock check.
struct Send {
  static constexpr std::string_view kName = "send";
  Group group = Group::pipeline;
  Tensor data;
  int peer = 0, tag = 0;
  void operands(auto read, auto /*write*/) const { read(data); }
};

struct Receive {
  static constexpr std::string_view kName = "receive";
  Group group = Group::pipeline;
  Tensor data;
  int peer = 0, tag = 0;
  void operands(auto /*read*/, auto write) const { write(data); }
};

/// Does nothing; its instruction's `after` makes its stream wait.
struct Join {
  static constexpr std::string_view kName = "join";
  void operands(auto /*read*/, auto /*write*/) const {}
};

template <class T>
concept Communication = requires(T op) {
  op.group;
};

}  // namespace op

using Op =
    std::variant<op::Join, op::Matmul, op::Add, op::Zero, op::ColumnSum, op::Sum, op::GeluBackward,
                 op::Swiglu, op::SwigluBackward, op::Norm, op::NormBackward, op::Rotary,
                 op::Attention, op::AttentionBackward, op::Embed, op::EmbedBackward, op::LogitStats,
                 op::CrossEntropy, op::Initialize, op::SumSquares, op::AdamW, op::AllReduce,
                 op::AllGather, op::ReduceScatter, op::Send, op::Receive, op::ScoreColumns,
                 op::SelectColumns, op::ListColumns, op::CountUpdates, op::KeptAdamW,
                 op::Accumulate, op::Copy, op::HostInitialize, op::HostAdamW, op::AwaitHost,
                 op::MoveKept>;

/// Calls `visit(tensor, written)` for each operand that is present.
template <class Visit>
void for_each_operand(const Op& operation, Visit visit) {
  const auto each = [&](bool written) {
    return [&visit, written](const auto&... tensors) {
      ((tensors ? visit(tensors, written) : void()), ...);
    };
  };
  std::visit([&](const auto& body) { body.operands(each(false), each(true)); }, operation);
}

}  // namespace parorch
