#include "common/train/layers/core_attention.hpp"

#include <algorithm>

namespace parorch {
namespace {

/// Room for what cuDNN asks: fp32 query gradients and row sums over whole tiles, and for grouped
/// queries each head's own key and value gradients.
std::int64_t attention_scratch_count(const op::AttentionShape& shape) {
  const std::int64_t copies = shape.heads == shape.kv_heads ? 1 : 2;
  const std::int64_t rows = std::int64_t{shape.batch} * shape.heads * round_up(shape.seq, 128);
  return rows * (copies * round_up(std::max(shape.head_dim, shape.value_dim), 32) + 4) + 1024;
}

op::CopyMatrix copy_all(const Tensor& from, const Tensor& to) {
  return copy_matrix({from}, {to}, 1, from.count);
}

op::CopyMatrix accumulating(op::CopyMatrix copy) {
  copy.accumulate = true;
  return copy;
}

}  // namespace

CoreAttention::CoreAttention(const LayerContext& context, const op::AttentionShape& shape)
    : context_(context),
      own_(context.sequence()),
      chunks_(shape),
      window_(shape.window > 0 ? shape.window : own_.seq),
      shared_rows_(own_.rank.size > 1 ? std::min(own_.chunk_tokens(), window_ - 1) : 0) {
  chunks_.batch *= own_.chunks();
  chunks_.seq = own_.chunk_tokens();
  if (chunks_.window >= chunks_.seq) chunks_.window = 0;
}

std::vector<CoreAttention::Tile> CoreAttention::tiles(int distance) const {
  const int ranks = own_.rank.size;
  const SequenceShard peer{own_.seq, {(own_.rank.index + ranks - distance) % ranks, ranks}};
  const int tokens = chunks_.seq;
  std::vector<Tile> found;
  for (int chunk = 0; chunk < chunks_.batch; ++chunk) {
    for (int theirs = 0; theirs < 2; ++theirs) {
      // So many positions lie between the last key and the first query.
      const int between = own_.start(chunk % 2) - peer.start(theirs) - tokens;
      const int reach = window_ - between;
      if (between < 0 || reach < 2) continue;
      Tile tile{chunks_, chunk};
      tile.shape.batch = 1;
      tile.shape.seq = std::min(tokens, reach - 1);
      tile.shape.window = reach < 2 * tile.shape.seq ? reach : 0;
      tile.shape.earlier_keys = true;
      const std::int64_t first_query = std::int64_t{chunk} * tokens;
      const std::int64_t end_key = std::int64_t{chunk / 2 * 2 + theirs + 1} * shared_rows_;
      tile.queries = {first_query, first_query + tile.shape.seq};
      tile.keys = {end_key - tile.shape.seq, end_key};
      tile.records = {cut_out(context_.positions, tile.queries), between};
      found.push_back(tile);
    }
  }
  return found;
}

void CoreAttention::copy_message(const Tensor& qkv, const Tensor& message, bool add_back) const {
  const std::int64_t columns = chunks_.key_value_columns();
  const int runs = shared_rows_ == chunks_.seq ? 1 : chunks_.batch;
  const std::int64_t rows = message.count / columns / runs;
  for (int run = 0; run < runs; ++run) {
    const Submatrix packed{message, columns, 0, run * rows};
    const Submatrix apart{qkv, chunks_.qkv_columns(), chunks_.query_columns(),
                          (run + 1) * (chunks_.rows() / runs) - rows};
    context_.builder.emit(add_back ? accumulating(copy_matrix(packed, apart, rows, columns))
                                   : copy_matrix(apart, packed, rows, columns));
  }
}

void CoreAttention::for_each_message(const Tensor& qkv,
                                     const std::function<void(int, const Tensor&)>& use) const {
  const int ranks = own_.rank.size;
  // The nearest chunks of two ranks are as many chunks apart as the ranks are.
  const int farthest = (window_ - 2) / chunks_.seq + 1;
  const Tensor own = context_.activation(message_count());
  copy_message(qkv, own, false);
  Tensor arrived = own;
  int arrived_distance = 0;
  for (int distance = 1; distance < ranks; ++distance) {
    if (std::min(distance, ranks - distance) > farthest) continue;
    const Tensor next = context_.activation(own.count);
    const int exchange =
        context_.builder.communicate(op::SendReceive{Group::context, own, next, distance});
    use(arrived_distance, arrived);
    context_.builder.join(exchange);
    arrived = next;
    arrived_distance = distance;
  }
  use(arrived_distance, arrived);
}

void CoreAttention::forward(const Tensor& qkv, const Tensor& out, const Tensor& log_sums) const {
  Builder& builder = context_.builder;
  const op::Attention within_chunks{qkv, out, log_sums, chunks_, {}, {context_.positions}};
  if (shared_rows_ == 0) {
    builder.emit(within_chunks);
    return;
  }
  const Tensor merged = out.type == DType::fp32 ? out : builder.temporary(DType::fp32, out.count);
  for_each_message(qkv, [&](int distance, const Tensor& key_values) {
    if (distance == 0) {
      builder.emit(within_chunks);
      if (merged != out) builder.emit(copy_all(out, merged));
    }
    for (const auto& [shape, chunk, queries, keys, records] : tiles(distance)) {
      const op::Attention part{cut_out(qkv, queries, shape.qkv_columns()),
                               context_.activation(shape.rows() * shape.out_columns()),
                               builder.temporary(DType::fp32, shape.rows() * shape.heads),
                               shape,
                               cut_out(key_values, keys, shape.key_value_columns()),
                               records};
      builder.emit(part);
      builder.emit(op::AttentionMerge{part.out, part.log_sums,
                                      cut_out(merged, queries, shape.out_columns()),
                                      log_sums.part(chunk, chunks_.batch), shape});
    }
  });
  if (merged != out) builder.emit(copy_all(merged, out));
}

Tensor CoreAttention::emit_backward(op::AttentionBackward pass) const {
  pass.grad_qkv = context_.activation(pass.qkv.count);
  pass.scratch = context_.builder.temporary(DType::fp32, attention_scratch_count(pass.shape));
  context_.builder.emit(pass);
  return pass.grad_qkv;
}

Tensor CoreAttention::backward(const Tensor& qkv, const Tensor& out, const Tensor& log_sums,
                               const Tensor& grad_out) const {
  const op::AttentionBackward within_chunks{qkv, out,     log_sums, grad_out, {},
                                            {},  chunks_, {},       {},       {context_.positions}};
  if (shared_rows_ == 0) return emit_backward(within_chunks);

  Builder& builder = context_.builder;
  const std::int64_t query_columns = chunks_.query_columns();
  const std::int64_t columns = chunks_.key_value_columns();
  const Tensor grad_queries = builder.temporary(DType::fp32, chunks_.rows() * query_columns);
  const Tensor grad_own = builder.temporary(DType::fp32, message_count());
  builder.emit(op::Zero{grad_queries});
  Tensor returning;
  const auto add_returned = [&] {
    if (returning) builder.emit(accumulating(copy_all(returning, grad_own)));
  };
  for_each_message(qkv, [&](int distance, const Tensor& key_values) {
    const Tensor grad_message = distance == 0 ? grad_own : context_.activation(key_values.count);
    builder.emit(op::Zero{grad_message});
    for (const auto& [shape, chunk, queries, keys, records] : tiles(distance)) {
      const Tensor sums = builder.temporary(DType::fp32, shape.rows() * shape.heads);
      builder.emit(copy_matrix({log_sums.part(chunk, chunks_.batch), chunks_.seq},
                               {sums, shape.seq}, shape.heads, shape.seq));
      const Tensor grad_keys = context_.activation(shape.rows() * columns);
      const Tensor grad =
          emit_backward({.qkv = cut_out(qkv, queries, shape.qkv_columns()),
                         .out = cut_out(out, queries, shape.out_columns()),
                         .log_sums = sums,
                         .grad_out = cut_out(grad_out, queries, shape.out_columns()),
                         .shape = shape,
                         .key_values = cut_out(key_values, keys, columns),
                         .grad_key_values = grad_keys,
                         .records = records});
      builder.emit(accumulating(copy_matrix({grad, shape.qkv_columns()},
                                            {grad_queries, query_columns, 0, queries.begin},
                                            shape.seq, query_columns)));
      builder.emit(accumulating(copy_all(grad_keys, cut_out(grad_message, keys, columns))));
    }
    if (distance == 0) return;
    add_returned();
    returning = context_.activation(key_values.count);
    builder.communicate(
        op::SendReceive{Group::context, grad_message, returning, own_.rank.size - distance});
  });
  // Last, so that it hides the last gradient's way back.
  const Tensor grad_qkv = emit_backward(within_chunks);
  add_returned();
  builder.emit(
      accumulating(copy_matrix({grad_queries, query_columns}, {grad_qkv, chunks_.qkv_columns()},
                               chunks_.rows(), query_columns)));
  copy_message(grad_qkv, grad_own, true);
  return grad_qkv;
}

}  // namespace parorch
