#include "common/train/ends.hpp"

namespace parorch {
namespace {

/// The most logits that exist at once. Fewer tokens at a time would slow the products.
constexpr std::int64_t kMaxLogits = 270'000'000;

}  // namespace

Ends::Ends(const Layers& layers)
    : layers_(layers),
      builder_(layers.builder),
      vocab_(vocab_shard(layers.model, layers.mesh.tensor)),
      per_token_(static_cast<float>(1.0 / layers.config.global_batch / layers.config.seq)) {
  const std::int64_t samples = layers.config.replica_batch();
  const std::int64_t tokens = samples * layers.config.seq;
  Program& program = builder_.program();
  program.samples = {layers.mesh.data.index * samples, (layers.mesh.data.index + 1) * samples};
  const bool masked = layers.config.masked_loss;
  program.tokens =
      builder_.persistent(MemoryKind::buffers, DType::int32, 2 * tokens + (masked ? 1 : 0));
  if (masked) {
    counted_ = program.tokens.slice(2 * tokens, 1);
    per_token_ = 1;
  }
  if (layers.mesh.last_stage()) {
    losses_ = builder_.persistent(MemoryKind::buffers, DType::fp32, tokens);
  }
}

Tensor Ends::ids(int half, int microbatch) const {
  return builder_.program().tokens.part(half, 2).part(microbatch, layers_.config.microbatches());
}

Tensor Ends::embed(int microbatch) const {
  const Tensor out = layers_.activation(layers_.rows() * layers_.model.width);
  const bool adds_positions = layers_.mesh.tensor.index == 0;
  builder_.emit(
      op::Embed{.ids = ids(0, microbatch),
                .table = layers_.store.weight(Role::table),
                .positions = adds_positions ? layers_.store.weight(Role::positions) : Tensor{},
                .out = out,
                .vocab = vocab_.ids,
                .seq = layers_.config.seq});
  return layers_.reduce(out);
}

void Ends::embed_backward(const Tensor& grad, int microbatch) const {
  const Tensor whole = layers_.gather(grad);
  const Gradient table = layers_.store.gradient(Role::table);
  if (!table.accumulate) builder_.emit(op::Zero{table.tensor});
  const Range own = vocab_.ids;
  const std::int64_t pad = layers_.model.pad_id;
  if (!own.contains(pad)) {
    builder_.emit(op::EmbedBackward{ids(0, microbatch), whole, table.tensor, own});
  } else {
    const std::int64_t width = layers_.model.width;
    for (const Range side : {Range{own.begin, pad}, Range{pad + 1, own.end}}) {
      if (side.size() == 0) continue;
      const Tensor rows = table.tensor.slice((side.begin - own.begin) * width, side.size() * width);
      builder_.emit(op::EmbedBackward{ids(0, microbatch), whole, rows, side});
    }
  }
  if (layers_.model.family != Family::gpt2) return;

  const Gradient positions = layers_.store.gradient(Role::positions);
  const std::int64_t used = std::int64_t{layers_.config.seq} * layers_.model.width;
  const Tensor unused = positions.tensor.slice(used, positions.tensor.count - used);
  if (!positions.accumulate && unused.count > 0) builder_.emit(op::Zero{unused});
  builder_.emit(op::ColumnSum{whole, positions.tensor.slice(0, used), positions.accumulate});
}

Tensor Ends::head(const Tensor& x, int microbatch) const {
  const Role role = layers_.model.tied ? Role::table : Role::head;
  const std::int64_t width = layers_.model.width;
  const std::int64_t rows = layers_.rows();
  const Tensor losses = losses_.part(microbatch, layers_.config.microbatches());
  const Normed normed = layers_.norm(x, Role::final_norm, kNoLayer);
  const Tensor input = layers_.gather(normed.output);
  const Tensor grad_input = layers_.activation(input.count);

  const std::int64_t passes = ceil_div(rows * vocab_.rows, kMaxLogits);
  const std::int64_t rows_a_pass = round_up(ceil_div(rows, passes), 128);
  for (std::int64_t first = 0; first < rows; first += rows_a_pass) {
    const std::int64_t count = std::min(rows_a_pass, rows - first);
    const Tensor some = input.slice(first * width, count * width);
    // The last pass's weight gradient must have let go of its logits.
    if (first > 0) builder_.join(builder_.latest(Stream::gradient));
    const op::Matmul logits = layers_.linear(some, layers_.store.weight(role), width);
    builder_.emit(logits);
    cross_entropy(logits.out, ids(1, microbatch).slice(first, count), losses.slice(first, count));
    layers_.linear_backward(some, logits.out, grad_input.slice(first * width, count * width), role,
                            kNoLayer);
  }
  return layers_.norm_backward(normed, layers_.reduce(grad_input), {}, Role::final_norm, kNoLayer);
}

void Ends::cross_entropy(const Tensor& logits, const Tensor& targets, const Tensor& losses) const {
  const Axis tensor = layers_.mesh.tensor;
  Tensor stats;
  if (tensor.size > 1) {
    // Three numbers a token cross the ranks, in one collective; the logits never do.
    stats = builder_.temporary(DType::fp32, 3 * targets.count * tensor.size);
    const Tensor own = stats.part(tensor.index, tensor.size);
    builder_.emit(op::LogitStats{logits, targets, own, vocab_.ids});
    builder_.emit(op::AllGather{Group::tensor, own, stats});
  }
  builder_.emit(op::CrossEntropy{logits, targets, stats, losses, vocab_.ids, per_token_, counted_});
}

void Ends::total_loss() const {
  const Tensor total = builder_.program().totals.slice(0, 1);
  if (losses_ && layers_.mesh.tensor.index == 0) {
    builder_.emit(op::Sum{losses_, total, per_token_});
  } else {
    builder_.emit(op::Zero{total});
  }
}

}  // namespace parorch
