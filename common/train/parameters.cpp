#include "common/train/parameters.hpp"

#include "common/base/error.hpp"

namespace parorch {
namespace {

/// Matrix multiplications run at full speed on multiples of this.
constexpr std::int64_t kVocabRowMultiple = 128;

Region region_of(const TensorSpec& spec) {
  if (spec.partial_gradient)
    return spec.is_matrix ? Region::partial_matrices : Region::partial_vectors;
  if (spec.split == Split::none)
    return spec.is_matrix ? Region::replicated_matrices : Region::replicated_vectors;
  return spec.is_matrix ? Region::split_matrices : Region::split_vectors;
}

/// The rank's rows and columns.
std::pair<Range, Range> block_of(const ModelSpec& model, const TensorSpec& spec, Axis tensor) {
  const auto share = [&](std::int64_t whole) {
    return Range{tensor.index * (whole / tensor.size), (tensor.index + 1) * (whole / tensor.size)};
  };
  const Range rows{0, spec.rows};
  const Range columns{0, spec.columns};
  switch (spec.split) {
    case Split::none:
      return {rows, columns};
    case Split::outputs:
      return {share(spec.rows), columns};
    case Split::inputs:
      return {rows, share(spec.columns)};
    case Split::vocabulary:
      return {vocab_shard(model, tensor).ids, columns};
  }
  unreachable();
}

Placement placement_of(const TensorSpec& spec, Range rows, Range columns) {
  // Where projections take turns in a stored tensor, a rank has whole turns.
  const std::int64_t turns = spec.interleaved_rows > 0 ? spec.stored_rows / spec.rows : 1;
  return {.columns = spec.columns,
          .row = spec.first_stored_row + turns * rows.begin,
          .column = columns.begin,
          .block_columns = columns.size(),
          .run_rows = spec.interleaved_rows,
          .run_stride = turns * spec.interleaved_rows};
}

/// Narrows `all` to this rank's experts, of whose every projection it has a part.
Placement experts_placement(const TensorSpec& spec, Placement all, Axis tensor, Axis expert) {
  all.row = expert.index * (spec.rows / expert.size);
  if (spec.split != Split::outputs || tensor.size == 1) return all;
  all.run_stride = spec.rows / spec.experts / 2;
  all.run_rows = all.run_stride / tensor.size;
  all.row += tensor.index * all.run_rows;
  return all;
}

}  // namespace

VocabShard vocab_shard(const ModelSpec& model, Axis tensor) {
  const std::int64_t rows = round_up(ceil_div(model.vocab, tensor.size), kVocabRowMultiple);
  const std::int64_t first = std::min<std::int64_t>(tensor.index * rows, model.vocab);
  return {{first, std::min<std::int64_t>(first + rows, model.vocab)}, rows};
}

std::vector<Parameter> shard_tensors(const ModelSpec& model, const std::vector<TensorSpec>& specs,
                                     Axis tensor, Axis expert) {
  std::vector<Parameter> parameters;
  for (const TensorSpec& spec : specs) {
    if (parameters.empty() || parameters.back().role != spec.role ||
        parameters.back().adapter != spec.adapter)
      parameters.push_back({spec.role, spec.layer, region_of(spec), spec.adapter, spec.frozen,
                            spec.experts > 0 && expert.size > 1, spec.is_buffer});
    Parameter& parameter = parameters.back();
    auto [rows, columns] = block_of(model, spec, tensor);
    Placement placement = placement_of(spec, rows, columns);
    if (spec.experts > 0) {
      rows = {0, rows.size() / expert.size};
      placement = experts_placement(spec, placement, tensor, expert);
    }
    parameter.shards.push_back({name_of(model, spec), spec.stored_rows, is_transposed(model, spec),
                                placement, rows.size() * columns.size(), spec.mean, spec.deviation,
                                spec.first_output / tensor.size, spec.first_a_row});
    const bool padded = spec.split == Split::vocabulary;
    parameter.count += (padded ? vocab_shard(model, tensor).rows : rows.size()) * columns.size();
  }
  return parameters;
}

}  // namespace parorch
