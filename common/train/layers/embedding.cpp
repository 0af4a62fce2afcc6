#include "common/train/layers/embedding.hpp"

namespace parorch {

Tensor Embedding::forward(const Tensor& ids) const {
  const Tensor out = context_.activation(context_.tokens() * context_.model.width);
  const bool adds_positions = context_.mesh.tensor().index == 0;
  context_.builder.emit(
      op::Embed{.ids = ids,
                .table = context_.store.weight(Role::table),
                .positions = adds_positions ? context_.store.weight(Role::positions) : Tensor{},
                .out = out,
                .vocab = own_ids_,
                .seq = context_.config.seq});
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
  const std::int64_t used = context_.config.seq * width;
  const Tensor unused = positions.tensor.slice(used, positions.tensor.count - used);
  if (!positions.accumulate && unused.count > 0) builder.emit(op::Zero{unused});
  builder.emit(op::ColumnSum{whole, positions.tensor.slice(0, used), positions.accumulate});
}

}  // namespace parorch
