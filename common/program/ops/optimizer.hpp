// The operations that initialise and update weights, on the device and on the host.
#pragma once

#include <cstdint>
#include <string_view>

#include "common/program/tensor.hpp"

namespace parorch::op {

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
  /// All zeros stand for an update that is not due, and AdamW then does nothing.
  [[nodiscard]] PARORCH_PORTABLE bool is_due() const { return mean_correction != 0; }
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

}  // namespace parorch::op
