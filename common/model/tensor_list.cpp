#include "common/model/tensor_list.hpp"

#include <cmath>
#include <utility>

namespace parorch {

TensorSpec& TensorList::vector(Role role, std::string_view module, std::int64_t rows, Split split) {
  return add({.role = role, .module = module, .rows = rows, .split = split});
}

TensorSpec& TensorList::bias(Role role, std::string_view module, std::int64_t rows, Split split) {
  return add({.role = role, .module = module, .is_bias = true, .rows = rows, .split = split});
}

TensorSpec& TensorList::matrix(Role role, std::string_view module, std::int64_t rows,
                               std::int64_t columns, Split split, float scale) {
  return add({.role = role,
              .module = module,
              .is_matrix = true,
              .rows = rows,
              .columns = columns,
              .split = split,
              .deviation = static_cast<float>(model_.init_std) * scale,
              .partial_gradient = split == Split::none && layer_ != kNoLayer});
}

void TensorList::inner_norm(Role role, std::string_view module, std::int64_t rows,
                            const NormSpec& spec) {
  TensorSpec& weight = vector(role, module, rows);
  weight.mean = spec.zero_centered ? 0 : 1;
  weight.partial_gradient = true;
}

void TensorList::norm(Role role, std::string_view module, const NormSpec& spec) {
  vector(role, module, model_.width).mean = spec.zero_centered ? 0 : 1;
  if (spec.kind == NormKind::layer_norm) bias(role, module, model_.width);
}

void TensorList::interleave(Role role, std::int64_t rows) {
  for (TensorSpec& tensor : tensors_) {
    if (tensor.role != role) continue;
    tensor.first_stored_row = tensor.first_stored_row / tensor.rows * rows;
    tensor.interleaved_rows = rows;
  }
}

void TensorList::adapt(Role role, const LoraSpec& lora) {
  std::vector<TensorSpec> as;
  std::vector<TensorSpec> bs;
  std::int64_t outputs = 0;
  for (const TensorSpec& base : tensors_) {
    if (base.role != role) continue;
    const std::int64_t first_output = std::exchange(outputs, outputs + base.rows);
    if (std::ranges::count(lora.modules, base.module) == 0) continue;
    const bool by_inputs = base.split == Split::inputs;
    if (as.empty() || as.back().module != base.module) {
      as.push_back({.role = role,
                    .layer = layer_,
                    .module = base.module,
                    .is_matrix = true,
                    .rows = lora.rank,
                    .columns = base.columns,
                    .split = by_inputs ? Split::inputs : Split::none,
                    .deviation = 1 / std::sqrt(3.F * static_cast<float>(base.columns)),
                    .stored_rows = lora.rank,
                    .adapter = Adapter::a,
                    .partial_gradient = !by_inputs});
    }
    TensorSpec& b = bs.emplace_back(base);
    b.columns = lora.rank;
    b.split = by_inputs ? Split::none : base.split;
    b.deviation = 0;
    b.adapter = Adapter::b;
    b.frozen = false;
    b.partial_gradient = b.split == Split::none;
    b.first_output = first_output;
    b.first_a_row = (std::ssize(as) - 1) * lora.rank;
  }
  for (const auto* matrices : {&as, &bs})
    tensors_.insert(tensors_.end(), matrices->begin(), matrices->end());
}

TensorSpec& TensorList::add(TensorSpec tensor) {
  tensor.layer = layer_;
  tensor.frozen = model_.lora.has_value();
  tensor.stored_rows = tensor.rows;
  for (TensorSpec& earlier : tensors_) {
    if (earlier.role != tensor.role || earlier.is_bias != tensor.is_bias ||
        earlier.module != tensor.module) {
      continue;
    }
    tensor.first_stored_row += earlier.rows;
    tensor.stored_rows = earlier.stored_rows += tensor.rows;
  }
  return tensors_.emplace_back(tensor);
}

}  // namespace parorch
