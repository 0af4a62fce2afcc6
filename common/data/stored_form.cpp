#include "common/data/stored_form.hpp"

#include <fmt/format.h>

#include "common/base/parse_number.hpp"
#include "common/model/family.hpp"

namespace parorch {

std::int64_t StoredForm::index_of(std::int64_t row, std::int64_t column) const {
  const std::int64_t start = row % tensor_rows() / rows * rows * columns;
  row %= rows;
  if (interleaved) row = row % (rows / 2) * 2 + row / (rows / 2);
  return start + (transposed ? column * rows + row : row * columns + column);
}

int layer_of(const ModelSpec& model, std::string_view name) {
  const std::string start = fmt::format("{}.", model.family->names.layers);
  return name.starts_with(start) ? leading_number(name.substr(start.size()), -1) : -1;
}

StoredForm stored_form(const ModelSpec& model, const ParameterSlice& slice, ExpertStorage storage) {
  const ModuleNames& names = model.family->names;
  const auto is = [&](std::string_view name) {
    return !name.empty() && slice.name.ends_with(name);
  };
  const bool is_input = is(names.experts_in) || is(names.experts_in_bias);
  const bool is_bias = is(names.experts_in_bias) || is(names.experts_out_bias);
  StoredForm form{.names = {slice.name},
                  .rows = slice.rows,
                  .columns = slice.placement.columns,
                  .transposed = slice.transposed};
  bool is_vector = form.columns == 1 && !slice.is_adapter;
  if (is_input || is_bias || is(names.experts_out)) {
    const int experts = model.layer(layer_of(model, slice.name)).experts.value().count;
    is_vector = is_bias;
    if (storage == ExpertStorage::fused || names.expert_down.empty()) {
      form.shape = {experts};
      form.matrices = experts;
      form.transposed = names.interleaved_experts;
      form.interleaved = names.interleaved_experts && is_input;
    } else {
      const std::string module = slice.name.substr(0, slice.name.rfind('.'));
      const auto projections = is_input ? std::vector{names.expert_gate, names.expert_up}
                                        : std::vector{names.expert_down};
      form.names.clear();
      for (int expert = 0; expert < experts; ++expert) {
        for (const std::string_view projection : projections)
          form.names.push_back(fmt::format("{}.{}.{}.weight", module, expert, projection));
      }
    }
    form.rows /= form.matrices * std::ssize(form.names);
  }
  if (form.transposed && !is_vector) form.shape.push_back(form.columns);
  form.shape.push_back(form.rows);
  if (!form.transposed && !is_vector) form.shape.push_back(form.columns);
  return form;
}

}  // namespace parorch
