#include "common/train/layers/context.hpp"

#include "common/base/fp8.hpp"

namespace parorch {

op::CopyMatrix copy_matrix(const Submatrix& from, const Submatrix& to, std::int64_t rows,
                           std::int64_t columns) {
  const auto span = [&](const Submatrix& of) {
    return of.whole.slice(of.row * of.stride + of.column, (rows - 1) * of.stride + columns);
  };
  return {span(from), span(to), rows, columns, from.stride, to.stride};
}

std::vector<TokenRun> LayerContext::token_runs() const {
  const std::int64_t first_sample =
      builder.program().samples.begin + std::int64_t{builder.label.microbatch} * config.micro_batch;
  if (config.cp == 1) return {{{0, tokens()}, 0, first_sample * config.seq}};
  const SequenceShard own = sequence();
  std::vector<TokenRun> runs;
  for (std::int64_t sample = first_sample; sample < first_sample + config.micro_batch; ++sample) {
    for (int chunk = 0; chunk < own.chunks(); ++chunk) {
      const std::int64_t row = std::ssize(runs) * own.chunk_tokens();
      runs.push_back({{row, row + own.chunk_tokens()},
                      own.start(chunk),
                      sample * config.seq + own.start(chunk)});
    }
  }
  return runs;
}

std::int64_t LayerContext::residual_count() const {
  return tokens() * model.width / (config.sequence_parallel ? config.tp : 1);
}

Tensor LayerContext::activation(std::int64_t count) const {
  return builder.temporary(config.dtype, count);
}

Tensor LayerContext::gather(const Tensor& x) const {
  if (!config.sequence_parallel) return x;
  const Tensor whole = activation(x.count * config.tp);
  builder.communicate(op::AllGather{Group::tensor, x, whole});
  return whole;
}

Tensor LayerContext::gather_for_weight_gradient(const Tensor& x) const {
  if (!config.sequence_parallel) return x;
  const Tensor whole = activation(x.count * config.tp);
  schedule([this, x, whole] { builder.communicate(op::AllGather{Group::tensor, x, whole}); });
  return whole;
}

Tensor LayerContext::reduce(const Tensor& x) const {
  if (!config.sequence_parallel) {
    if (config.tp > 1) builder.communicate(op::AllReduce{Group::tensor, x});
    return x;
  }
  const Tensor part = activation(x.count / config.tp);
  builder.communicate(op::ReduceScatter{Group::tensor, x, part});
  return part;
}

bool LayerContext::in_fp8(Role role, int layer, std::int64_t outputs, std::int64_t inputs) const {
  return config.fp8 && layer != kNoLayer && role != Role::router && outputs % kFp8Multiple == 0 &&
         inputs % kFp8Multiple == 0;
}

Tensor LayerContext::scaled(const Tensor& x, double factor) const {
  if (factor == 1) return x;
  op::CopyMatrix copy = copy_matrix({x}, {activation(x.count)}, 1, x.count);
  copy.scale = static_cast<float>(factor);
  builder.emit(copy);
  return copy.to;
}

void LayerContext::sum_into_gradient(const Tensor& x, Role role, int layer) const {
  if (!store.trains(role, layer)) return;
  schedule([this, x, role, layer] {
    const Gradient gradient = store.gradient(role, layer);
    builder.emit(op::ColumnSum{x, gradient.tensor, gradient.accumulate}, Stream::gradient);
  });
}

}  // namespace parorch
