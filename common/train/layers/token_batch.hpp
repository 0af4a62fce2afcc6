// The token ids that the host hands a step: this replica's inputs, and then its targets.
#pragma once

#include "common/train/layers/context.hpp"

namespace parorch {

class TokenBatch {
 public:
  explicit TokenBatch(const LayerContext& context) : microbatches_(context.config.microbatches()) {
    const std::int64_t samples = context.config.replica_batch();
    const std::int64_t tokens = samples * context.config.seq;
    const int replica = context.mesh.data().index;
    const bool masked = context.config.masked_loss;
    Program& program = context.builder.program();
    program.samples = {replica * samples, (replica + 1) * samples};
    program.tokens = context.builder.persistent(MemoryKind::buffers, DType::int32,
                                                2 * tokens + (masked ? 1 : 0));
    ids_ = program.tokens.slice(0, 2 * tokens);
    if (masked) counted_ = program.tokens.slice(2 * tokens, 1);
  }

  [[nodiscard]] Tensor inputs(int microbatch) const {
    return ids_.part(0, 2).part(microbatch, microbatches_);
  }
  [[nodiscard]] Tensor targets(int microbatch) const {
    return ids_.part(1, 2).part(microbatch, microbatches_);
  }
  /// With `masked_loss`: how many targets the global batch has. Otherwise absent.
  [[nodiscard]] const Tensor& counted() const { return counted_; }

 private:
  int microbatches_;
  Tensor ids_;
  Tensor counted_;
};

}  // namespace parorch
