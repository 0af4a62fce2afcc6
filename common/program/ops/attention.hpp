// The operations of attention.
#pragma once

#include <cstdint>
#include <string_view>

#include "common/program/tensor.hpp"

namespace parorch::op {

/// A row of qkv[batch · seq, qkv_columns] is all queries, keys, then values.
/// Query head h uses key-value head h / (heads / kv_heads).
struct AttentionShape {
  int batch = 0, seq = 0, heads = 0, kv_heads = 0, head_dim = 0;
  int window = 0;      ///< A query sees so many keys, its own among them; 0 for all before it.
  float scale = 0;     ///< Of the scores; 0 for 1 / sqrt(head_dim).
  float soft_cap = 0;  ///< A scaled score s becomes soft_cap · tanh(s / soft_cap); 0 for none.
  int value_dim = 0;   ///< 0 for head_dim.
  /// The keys and values are those of the `seq` positions before the first query. They then lie in
  /// a tensor of their own, [batch · seq, key_value_columns], and every query must see one.
  bool earlier_keys = false;
  auto operator<=>(const AttentionShape&) const = default;
  [[nodiscard]] PARORCH_PORTABLE float score_scale() const {
    return scale != 0 ? scale : 1 / sqrtf(static_cast<float>(head_dim));
  }
  /// How far the first query's position is past the first key's.
  [[nodiscard]] PARORCH_PORTABLE int lead() const { return earlier_keys ? seq : 0; }
  [[nodiscard]] PARORCH_PORTABLE int keys_seen() const {
    return window > 0 ? window : seq + lead();
  }
  // A query sees the keys from `first_key` up to `end_key`, and a key is seen likewise.
  [[nodiscard]] PARORCH_PORTABLE int first_key(int query) const {
    return query + lead() < keys_seen() ? 0 : query + lead() - keys_seen() + 1;
  }
  [[nodiscard]] PARORCH_PORTABLE int end_key(int query) const {
    return earlier_keys || query >= seq ? seq : query + 1;
  }
  [[nodiscard]] PARORCH_PORTABLE int first_query(int key) const { return earlier_keys ? 0 : key; }
  [[nodiscard]] PARORCH_PORTABLE int end_query(int key) const {
    return key - lead() + keys_seen() < seq ? key - lead() + keys_seen() : seq;
  }
  [[nodiscard]] PARORCH_PORTABLE bool sees(int query, int key) const {
    return key <= (earlier_keys ? seq - 1 : query) && query - key < keys_seen() - lead();
  }
  [[nodiscard]] PARORCH_PORTABLE std::int64_t key_columns() const {
    return std::int64_t{kv_heads} * head_dim;
  }
  [[nodiscard]] PARORCH_PORTABLE std::int64_t rows() const { return std::int64_t{batch} * seq; }
  /// From an index into [rows, heads] to one into log_sums[batch, heads, seq].
  [[nodiscard]] PARORCH_PORTABLE std::int64_t log_sum_of(std::int64_t i) const {
    return (i / heads / seq * heads + i % heads) * seq + i / heads % seq;
  }
  [[nodiscard]] PARORCH_PORTABLE int value_size() const {
    return value_dim > 0 ? value_dim : head_dim;
  }
  [[nodiscard]] PARORCH_PORTABLE std::int64_t query_columns() const {
    return std::int64_t{heads} * head_dim;
  }
  [[nodiscard]] PARORCH_PORTABLE std::int64_t out_columns() const {
    return std::int64_t{heads} * value_size();
  }
  [[nodiscard]] PARORCH_PORTABLE std::int64_t first_value() const {
    return query_columns() + key_columns();
  }
  [[nodiscard]] PARORCH_PORTABLE std::int64_t qkv_columns() const {
    return query_columns() + key_value_columns();
  }
  [[nodiscard]] PARORCH_PORTABLE std::int64_t key_value_columns() const {
    return key_columns() + std::int64_t{kv_heads} * value_size();
  }
  /// Of the rows that `keys_in` gives, each a position's keys and then its values.
  [[nodiscard]] PARORCH_PORTABLE std::int64_t key_stride() const {
    return earlier_keys ? key_value_columns() : qkv_columns();
  }
  [[nodiscard]] Tensor keys_in(const Tensor& qkv, const Tensor& key_values) const {
    return earlier_keys ? key_values : qkv.slice(query_columns(), qkv.count - query_columns());
  }
};

/// Turns the elements (i, i + pairs) of each query and key by the angle whose cosine and sine
/// are in the fp32 angles[seq, pairs, 2]. `inverse` turns back, which is the gradient.
struct Rotary {
  static constexpr std::string_view kName = "rotary";
  Tensor angles, qkv;
  AttentionShape shape;
  bool inverse = false;
  void operands(auto read, auto write) const { read(angles), write(qkv); }
  [[nodiscard]] int pairs() const { return static_cast<int>(angles.count / 2 / shape.seq); }
};

/// How queries and keys are normalised: an RMSNorm that scales by weight + weight_offset. Without
/// `sums` it is over each head, and a weight has head_dim elements. Otherwise it is over all the
/// queries and over all the keys of `ranks` ranks, a weight has this rank's columns, and the fp32
/// sums[rows, 2] are QueryKeySums' of all those ranks.
struct QueryKeyScaling {
  Tensor query_weight, key_weight, sums;
  float eps = 0, weight_offset = 0;
  int ranks = 1;
};

/// Copies the queries and keys to input[rows, (heads + kv_heads) · head_dim], normalises them in
/// place, and does a Rotary of whole heads if there are `angles`.
struct QueryKeyNorm {
  static constexpr std::string_view kName = "qk-norm";
  Tensor angles, qkv, input;
  AttentionShape shape;
  QueryKeyScaling norm;
  void operands(auto read, auto write) const {
    read(angles, norm.query_weight, norm.key_weight, norm.sums), write(qkv, input);
  }
};

/// Takes grad_qkv back through a QueryKeyNorm in place, and replaces `input` with the terms whose
/// column sums are the weights' gradient. With `norm.sums`, `products` are QueryKeySums' of
/// grad_qkv.
struct QueryKeyNormBackward {
  static constexpr std::string_view kName = "qk-norm-backward";
  Tensor angles, products, grad_qkv, input;
  AttentionShape shape;
  QueryKeyScaling norm;
  void operands(auto read, auto write) const {
    read(angles, products, norm.query_weight, norm.key_weight, norm.sums), write(grad_qkv, input);
  }
};

/// The fp32 out[rows, 2] get the sums over a row's queries and over its keys: of qkv², or with a
/// QueryKeyNorm's `input`, of qkv · input · (weight + weight_offset).
struct QueryKeySums {
  static constexpr std::string_view kName = "qk-sums";
  Tensor qkv, input, out;
  AttentionShape shape;
  QueryKeyScaling norm;  ///< Only its weights.
  void operands(auto read, auto write) const {
    read(qkv, input, norm.query_weight, norm.key_weight), write(out);
  }
};

/// Lays out latent attention's qkv from queries[rows, heads, head_dim], from key_values[rows,
/// heads, head_dim - rope_dim + value_dim], and from the last rope_dim columns of `latent`, which
/// end every head's key. It rotates the last rope_dim elements of each query and key. With
/// `backward`, the same tensors are gradients, and it goes the other way.
struct LatentQkv {
  static constexpr std::string_view kName = "latent-qkv";
  Tensor angles, queries, key_values, latent, qkv;
  AttentionShape shape;
  int rope_dim = 0;
  bool interleaved = false, backward = false;
  void operands(auto read, auto write) const {
    if (backward) {
      read(angles, qkv), write(queries, key_values, latent);
    } else {
      read(angles, queries, key_values, latent), write(qkv);
    }
  }
};

/// log(eᵃ + eᵇ)
PARORCH_PORTABLE float log_add(float a, float b) {
  return fmaxf(a, b) + log1pf(expf(-fabsf(a - b)));
}

/// Corrects an Attention's results for one more score in each softmax, sinks[head], which has no
/// value. AttentionBackward then needs no change.
struct AttentionSinks {
  static constexpr std::string_view kName = "attention-sinks";
  Tensor sinks, out, log_sums;
  AttentionShape shape;
  void operands(auto read, auto write) const { read(sinks), write(out, log_sums); }
};

/// The columns of the fp32 terms[rows, heads] sum to the sinks' gradient.
struct AttentionSinksBackward {
  static constexpr std::string_view kName = "attention-sinks-backward";
  Tensor sinks, out, log_sums, grad_out, terms;
  AttentionShape shape;
  void operands(auto read, auto write) const { read(sinks, out, log_sums, grad_out), write(terms); }
};

/// Keeps packed records apart: a query sees no key from before the start of its record. With
/// `earlier_keys` it may then see none; its `out` is 0 and its log_sums is -inf.
struct PackedRecords {
  Tensor positions;  ///< int32 [batch · seq]: each query's position in its record. Optional.
  int gap = 0;  ///< With `earlier_keys`: the positions between the last key and the first query.
  /// The first key that a query sees, where `position` is its entry of `positions`.
  [[nodiscard]] PARORCH_PORTABLE int first_key(const AttentionShape& shape, int query,
                                               int position) const {
    const int start = query + shape.lead() + gap - position;
    return start > shape.first_key(query) ? start : shape.first_key(query);
  }
};

/// Causal. The fp32 log_sums[batch, heads, seq] get the logarithm of
/// each softmax denominator.
struct Attention {
  static constexpr std::string_view kName = "attention";
  Tensor qkv, out, log_sums;
  AttentionShape shape;
  Tensor key_values;  ///< Only for `earlier_keys`.
  PackedRecords records;
  void operands(auto read, auto write) const {
    read(qkv, key_values, records.positions), write(out, log_sums);
  }
  [[nodiscard]] Tensor keys() const { return shape.keys_in(qkv, key_values); }
};

/// `scratch` is fp32, with at least as many elements as `out` and `log_sums` together. If those two
/// are the results over more keys than these, it gives these keys' term of the gradient.
struct AttentionBackward {
  static constexpr std::string_view kName = "attention-backward";
  Tensor qkv, out, log_sums, grad_out, grad_qkv, scratch;
  AttentionShape shape;
  Tensor key_values, grad_key_values;  ///< Only for `earlier_keys`.
  PackedRecords records;
  void operands(auto read, auto write) const {
    read(qkv, key_values, records.positions, out, log_sums, grad_out);
    write(grad_qkv, grad_key_values, scratch);
  }
  [[nodiscard]] Tensor keys() const { return shape.keys_in(qkv, key_values); }
  [[nodiscard]] Tensor grad_keys() const { return shape.keys_in(grad_qkv, grad_key_values); }
};

/// Extends the fp32 results of attention over some keys, `out` and log_sums[heads, seq or more], by
/// those of an Attention of one sample over further keys.
struct AttentionMerge {
  static constexpr std::string_view kName = "attention-merge";
  Tensor part, part_log_sums, out, log_sums;
  AttentionShape shape;
  void operands(auto read, auto write) const { read(part, part_log_sums), write(out, log_sums); }
  /// From an index into [seq, heads] to one into `log_sums`.
  [[nodiscard]] PARORCH_PORTABLE std::int64_t log_sum_of(std::int64_t i) const {
    return i % shape.heads * (log_sums.count / shape.heads) + i / shape.heads;
  }
};

}  // namespace parorch::op
