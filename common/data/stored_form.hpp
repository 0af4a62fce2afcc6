// How checkpoints store what parorch holds as one matrix [outputs, inputs].
#pragma once

#include <string>
#include <vector>

#include "common/model/spec.hpp"
#include "common/program/program.hpp"

namespace parorch {

/// All of a layer's experts in one 3-D tensor, or a tensor for each expert and projection. A family
/// that has no names for the latter is always fused.
enum class ExpertStorage : std::uint8_t { fused, separate };

struct StoredForm {
  /// The stored tensors, which have equal shares of the rows in this order.
  std::vector<std::string> names;
  std::vector<std::int64_t> shape;     ///< Of each.
  std::int64_t matrices = 1;           ///< In each, end to end.
  std::int64_t rows = 0, columns = 0;  ///< Of one matrix, before it is transposed.
  bool transposed = false;
  bool interleaved = false;  ///< A matrix's halves take turns, row by row. Only if transposed.

  [[nodiscard]] std::int64_t tensor_rows() const { return matrices * rows; }
  /// An element's index within the stored tensor that has its row of the whole.
  [[nodiscard]] std::int64_t index_of(std::int64_t row, std::int64_t column) const;
};

/// Of the slice's whole tensor, with names as ParameterSlice has them.
StoredForm stored_form(const ModelSpec& model, const ParameterSlice& slice, ExpertStorage storage);

/// The layer of a tensor with that name, or -1.
int layer_of(const ModelSpec& model, std::string_view name);

}  // namespace parorch
