// Causal attention of this rank's queries over the keys of the whole sequence.
//
// Under context parallelism it is ring attention. Each chunk attends to itself, and then to each
// earlier chunk that it sees; the results are merged by their softmax denominators. Keys and values
// come from one rank after another, while the last rank's are being used, so memory does not grow
// with the sequence. Their gradients go straight back to their rank, which sums them in fp32. Under
// a sliding window, only near ranks exchange, and only the rows that another chunk can see.
#pragma once

#include <vector>

#include "common/train/layers/context.hpp"

namespace parorch {

class CoreAttention {
 public:
  /// `shape` has this rank's tokens, and the window within the whole sequence.
  CoreAttention(const LayerContext& context, const op::AttentionShape& shape);

  /// With each chunk as a sample, which is how `log_sums` is laid out.
  [[nodiscard]] const op::AttentionShape& chunk_shape() const { return chunks_; }

  void forward(const Tensor& qkv, const Tensor& out, const Tensor& log_sums) const;
  /// Returns the gradient of qkv.
  [[nodiscard]] Tensor backward(const Tensor& qkv, const Tensor& out, const Tensor& log_sums,
                                const Tensor& grad_out) const;

 private:
  /// The first queries of one of this rank's chunks, and the last keys of an earlier chunk.
  struct Tile {
    op::AttentionShape shape;
    int chunk;      ///< Of the queries, counted through the samples.
    Range queries;  ///< Rows of qkv.
    Range keys;     ///< Rows of a message.
    op::PackedRecords records;
  };

  /// Those with the keys of the rank `distance` before this one.
  [[nodiscard]] std::vector<Tile> tiles(int distance) const;
  /// Calls `use(distance, keys and values)` for this rank's own, and then for each other's that any
  /// rank needs.
  void for_each_message(const Tensor& qkv,
                        const std::function<void(int, const Tensor&)>& use) const;
  /// Packs the rows that other chunks see, or with `add_back` adds a message's rows to `qkv`.
  void copy_message(const Tensor& qkv, const Tensor& message, bool add_back) const;
  [[nodiscard]] std::int64_t message_count() const {
    return std::int64_t{chunks_.batch} * shared_rows_ * chunks_.key_value_columns();
  }
  /// Emits `pass` with a new gradient of qkv, which it returns, and new scratch.
  [[nodiscard]] Tensor emit_backward(op::AttentionBackward pass) const;

  const LayerContext& context_;
  SequenceShard own_;
  op::AttentionShape chunks_;
  int window_;       ///< The sequence's length if there is none.
  int shared_rows_;  ///< Later chunks see so many of a chunk's last rows.
};

}  // namespace parorch
