#include "common/train/layers/embedding.hpp"

namespace parorch {

Tensor Embedding::forward(const Tensor& ids) const {
  const std::int64_t width = context_.model.width;
  const Tensor out = context_.activation(context_.tokens() * width);
  const Tensor positions =
      context_.mesh.tensor().index == 0 ? context_.store.weight(Role::positions) : Tensor{};
  const Tensor by_sample = context_.positions ? Tensor{} : positions;
  const int seq = context_.sequence().chunk_tokens();
  for (const TokenRun& run : context_.token_runs()) {
    context_.builder.emit(op::Embed{.ids = cut_out(ids, run.rows),
                                    .table = context_.store.weight(Role::table),
                                    .positions = by_sample.slice(run.position * width, seq * width),
                                    .out = cut_out(out, run.rows, width),
                                    .vocab = own_ids_,
                                    .seq = seq});
  }
  if (positions && context_.positions) {
    const Tensor by_record = context_.activation(out.count);
    context_.builder.emit(op::Embed{.ids = context_.positions,
                                    .table = positions,
                                    .out = by_record,
                                    .vocab = {0, positions.count / width},
                                    .seq = seq});
    context_.builder.emit(op::Add{.a = out, .b = by_record, .out = out});
  }
  return context_.scaled(context_.reduce(out), context_.model.embedding_scale);
}

void Embedding::backward(const Tensor& ids, const Tensor& grad) const {
  if (!context_.store.trains(Role::table)) return;
  Builder& builder = context_.builder;
  const std::int64_t width = context_.model.width;
  const Tensor whole = context_.gather(context_.scaled(grad, context_.model.embedding_scale));
  const Gradient table = context_.store.gradient(Role::table);
  if (!table.accumulate) builder.emit(op::Zero{table.tensor});
  const std::int64_t pad = context_.model.pad_id;
  if (!own_ids_.contains(pad)) {
    builder.emit(op::EmbedBackward{ids, whole, table.tensor, own_ids_});
  } else {
    for (const Range side : {Range{own_ids_.begin, pad}, Range{pad + 1, own_ids_.end}}) {
      if (side.size() == 0) continue;
      const Tensor rows =
          table.tensor.slice((side.begin - own_ids_.begin) * width, side.size() * width);
      builder.emit(op::EmbedBackward{ids, whole, rows, side});
    }
  }
  if (!context_.model.learned_positions) return;

  const Gradient positions = context_.store.gradient(Role::positions);
  if (context_.positions) {
    if (!positions.accumulate) builder.emit(op::Zero{positions.tensor});
    builder.emit(op::EmbedBackward{
        context_.positions, whole, positions.tensor, {0, positions.tensor.count / width}});
    return;
  }
  const std::vector<TokenRun> runs = context_.token_runs();
  const std::int64_t count = context_.sequence().chunk_tokens() * width;
  // Several runs add to their positions, and a lone one writes them.
  const std::int64_t written = runs.size() > 1 ? 0 : count;
  const Tensor rest = positions.tensor.slice(written, positions.tensor.count - written);
  if (!positions.accumulate && rest.count > 0) builder.emit(op::Zero{rest});
  for (const TokenRun& run : runs) {
    builder.emit(op::ColumnSum{cut_out(whole, run.rows, width),
                               positions.tensor.slice(run.position * width, count),
                               positions.accumulate || written == 0});
  }
}

}  // namespace parorch
