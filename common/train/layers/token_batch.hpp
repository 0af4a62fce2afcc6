// The token ids that the host hands a step: this replica's inputs, and then its targets.
#pragma once

#include "common/train/layers/context.hpp"

namespace parorch {

class TokenBatch {
 public:
  explicit TokenBatch(const LayerContext& context) : context_(context) {
    const std::int64_t samples = context.config.replica_batch();
    const std::int64_t tokens = samples * context.config.seq;
    const int replica = context.mesh.data().index;
    const std::int64_t count = (context.config.isolate_records ? 3 : 2) * tokens;
    const bool masked = context.config.masked_loss;
    Program& program = context.builder.program();
    program.samples = {replica * samples, (replica + 1) * samples};
    program.tokens =
        context.builder.persistent(MemoryKind::buffers, DType::int32, count + (masked ? 1 : 0));
    ids_ = program.tokens.slice(0, 2 * tokens);
    if (context.config.isolate_records) positions_ = program.tokens.slice(2 * tokens, tokens);
    if (masked) counted_ = program.tokens.slice(count, 1);
  }

  [[nodiscard]] Tensor inputs(int microbatch) const { return own_ids(ids_.part(0, 2), microbatch); }
  [[nodiscard]] Tensor targets(int microbatch) const {
    return own_ids(ids_.part(1, 2), microbatch);
  }
  /// With `isolate_records`: each input's position in its record. Otherwise absent.
  [[nodiscard]] Tensor positions(int microbatch) const {
    return positions_ ? own_ids(positions_, microbatch) : Tensor{};
  }
  /// With `masked_loss`: how many targets the global batch has. Otherwise absent.
  [[nodiscard]] const Tensor& counted() const { return counted_; }

 private:
  /// A context-parallel rank is handed whole sequences, and copies its chunks out.
  [[nodiscard]] Tensor own_ids(const Tensor& all, int microbatch) const {
    const Config& config = context_.config;
    const Tensor whole = all.part(microbatch, config.microbatches());
    if (config.cp == 1) return whole;
    const SequenceShard own = context_.sequence();
    const std::int64_t tokens = own.chunk_tokens();
    const Tensor ids = context_.builder.temporary(DType::int32, context_.tokens());
    for (int chunk = 0; chunk < own.chunks(); ++chunk) {
      context_.builder.emit(copy_matrix({whole, config.seq, own.start(chunk)},
                                        {ids, own.chunks() * tokens, chunk * tokens},
                                        config.micro_batch, tokens));
    }
    return ids;
  }

  const LayerContext& context_;
  Tensor ids_;
  Tensor positions_;
  Tensor counted_;
};

}  // namespace parorch
