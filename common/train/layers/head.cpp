#include "common/train/layers/head.hpp"

namespace parorch {

std::int64_t most_logits(std::int64_t vocab) {
  constexpr std::int64_t kTokens = 4096;
  return std::clamp<std::int64_t>(kTokens * vocab, 270'000'000, 640'000'000);
}

Head::Head(const LayerContext& context, const TokenBatch& batch)
    : context_(context),
      batch_(batch),
      norm_(context, context.model.final_norm, Role::final_norm),
      projection_(context, context.model.tied ? Role::table : Role::head, kNoLayer,
                  context.model.width),
      vocab_(vocab_shard(context.model, context.mesh.tensor())),
      per_token_(batch.counted()
                     ? 1
                     : static_cast<float>(1.0 / context.config.global_batch / context.config.seq)) {
  if (!context.mesh.last_stage()) return;
  losses_ = context.builder.persistent(MemoryKind::buffers, DType::fp32,
                                       context.tokens() * context.config.microbatches());
}

Tensor Head::forward_backward(const Tensor& x, int microbatch) const {
  const std::int64_t width = context_.model.width;
  const std::int64_t tokens = context_.tokens();
  const Tensor losses = losses_.part(microbatch, context_.config.microbatches());
  const Tensor targets = batch_.targets(microbatch);
  const Norm::Saved normed = norm_.forward(x);
  // Scaling the projection's input touches far fewer numbers than scaling the logits.
  const double scale = context_.model.logit_scale;
  const Tensor input = context_.gather(context_.scaled(normed.output, scale));
  const Tensor grad_input = context_.activation(input.count);

  const std::int64_t passes = ceil_div(tokens * vocab_.rows, most_logits(vocab_.rows));
  const std::int64_t tokens_a_pass = round_up(ceil_div(tokens, passes), 128);
  for (std::int64_t first = 0; first < tokens; first += tokens_a_pass) {
    const Range some{first, std::min(first + tokens_a_pass, tokens)};
    // The last pass's weight gradient must have let go of its logits.
    if (first > 0) context_.builder.join(context_.builder.latest(Stream::gradient));
    const Tensor logits = projection_.forward(cut_out(input, some, width), {});
    // It turns the logits into their gradient.
    cross_entropy(logits, cut_out(targets, some), cut_out(losses, some));
    projection_.backward(cut_out(input, some, width), logits, cut_out(grad_input, some, width));
  }
  const Tensor grad =
      norm_.backward(normed, context_.scaled(context_.reduce(grad_input), scale), {});
  // Logits of the largest size are worth freeing before the last block's backward pass.
  if (passes > 1) context_.builder.join(context_.builder.latest(Stream::gradient));
  return grad;
}

void Head::cross_entropy(const Tensor& logits, const Tensor& targets, const Tensor& losses) const {
  const Axis tensor = context_.mesh.tensor();
  const auto soft_cap = static_cast<float>(context_.model.logit_soft_cap);
  Tensor stats;
  if (tensor.size > 1) {
    // Three numbers a token cross the ranks, in one collective; the logits never do.
    stats = context_.builder.temporary(DType::fp32, 3 * targets.count * tensor.size);
    const Tensor own = stats.part(tensor.index, tensor.size);
    context_.builder.emit(op::LogitStats{logits, targets, own, vocab_.ids, soft_cap});
    context_.builder.communicate(op::AllGather{Group::tensor, own, stats});
  }
  context_.builder.emit(op::CrossEntropy{logits, targets, stats, losses, vocab_.ids, per_token_,
                                         batch_.counted(), soft_cap});
}

void Head::total_loss() const {
  const Tensor total = context_.builder.program().totals.slice(0, 1);
  if (losses_ && context_.mesh.tensor().index == 0) {
    context_.builder.emit(op::Sum{losses_, total, per_token_});
  } else {
    context_.builder.emit(op::Zero{total});
  }
}

}  // namespace parorch
