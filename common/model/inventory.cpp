#include "common/model/inventory.hpp"

#include <array>
#include <cmath>
#include <span>

#include "common/model/family.hpp"

namespace parorch {
namespace {

const ModuleNames& names_of(const ModelSpec& model) {
  static const ModuleNames unnamed;
  return model.family == nullptr ? unnamed : model.family->names;
}

class TensorList {
 public:
  TensorList(const ModelSpec& model, int layer) : model_(model), layer_(layer) {
    tensors_.reserve(16);
  }

  void norm(Role role, std::string_view module, const NormSpec& spec) {
    add({.role = role, .module = module, .rows = model_.width, .mean = 1});
    if (spec.kind == NormKind::layer_norm) bias(role, module, model_.width, Split::none);
  }

  void bias(Role role, std::string_view module, std::int64_t rows, Split split) {
    add({.role = role, .module = module, .is_bias = true, .rows = rows, .split = split});
  }

  void matrix(Role role, std::string_view module, std::int64_t rows, std::int64_t columns,
              Split split, float scale = 1) {
    add({.role = role,
         .module = module,
         .is_matrix = true,
         .rows = rows,
         .columns = columns,
         .split = split,
         .deviation = static_cast<float>(model_.init_std) * scale});
  }

  std::vector<TensorSpec> take() { return std::move(tensors_); }

 private:
  void add(TensorSpec tensor) {
    tensor.layer = layer_;
    tensor.stored_rows = tensor.rows;
    for (TensorSpec& earlier : tensors_) {
      if (earlier.role != tensor.role || earlier.is_bias != tensor.is_bias ||
          earlier.module != tensor.module) {
        continue;
      }
      tensor.first_stored_row += earlier.rows;
      tensor.stored_rows = earlier.stored_rows += tensor.rows;
    }
    tensors_.push_back(tensor);
  }

  const ModelSpec& model_;
  int layer_;
  std::vector<TensorSpec> tensors_;
};

std::int64_t count_of(const std::vector<TensorSpec>& tensors) {
  std::int64_t count = 0;
  for (const TensorSpec& tensor : tensors) count += tensor.count();
  return count;
}

}  // namespace

std::vector<TensorSpec> layer_tensors(const ModelSpec& model, int layer) {
  const ModuleNames& names = names_of(model);
  const auto& [norm, attention, mlp] = model.layer(layer);
  const std::int64_t width = model.width;
  const auto residual_scale =
      static_cast<float>(model.scaled_residual_init ? 1 / std::sqrt(2.0 * model.layers) : 1);
  const std::array qkv = {std::pair(names.query, attention.query_width()),
                          std::pair(names.key, attention.key_width()),
                          std::pair(names.value, attention.key_width())};
  const std::array ups = {names.gate, names.up};
  const auto mlp_inputs = std::span(ups).last(mlp.activation == Activation::swiglu ? 2 : 1);

  TensorList list(model, layer);
  list.norm(Role::attention_norm, names.attention_norm, norm);
  if (attention.out_bias) list.bias(Role::attention_norm, names.attention_out, width, Split::none);
  list.norm(Role::mlp_norm, names.mlp_norm, norm);
  if (mlp.down_bias) list.bias(Role::mlp_norm, names.down, width, Split::none);
  for (const auto& [module, rows] : qkv)
    list.matrix(Role::qkv, module, rows, width, Split::outputs);
  list.matrix(Role::attention_out, names.attention_out, width, attention.query_width(),
              Split::inputs, residual_scale);
  for (const auto module : mlp_inputs)
    list.matrix(Role::mlp_in, module, mlp.width, width, Split::outputs);
  list.matrix(Role::mlp_out, names.down, width, mlp.width, Split::inputs, residual_scale);
  for (const auto& [module, rows] : qkv) {
    if (attention.qkv_bias) list.bias(Role::qkv_bias, module, rows, Split::outputs);
  }
  for (const auto module : mlp_inputs) {
    if (mlp.up_bias) list.bias(Role::mlp_bias, module, mlp.width, Split::outputs);
  }
  return list.take();
}

std::vector<TensorSpec> embedding_tensors(const ModelSpec& model) {
  TensorList list(model, kNoLayer);
  if (model.learned_positions) {
    list.matrix(Role::positions, names_of(model).positions, model.positions, model.width,
                Split::none);
  }
  list.matrix(Role::table, names_of(model).embedding, model.vocab, model.width, Split::vocabulary);
  return list.take();
}

std::vector<TensorSpec> head_tensors(const ModelSpec& model) {
  TensorList list(model, kNoLayer);
  list.norm(Role::final_norm, names_of(model).final_norm, model.final_norm);
  if (!model.tied)
    list.matrix(Role::head, names_of(model).head, model.vocab, model.width, Split::vocabulary);
  return list.take();
}

std::string name_of(const ModelSpec& model, const TensorSpec& tensor) {
  std::string name;
  if (tensor.layer != kNoLayer)
    name.append(names_of(model).layers).append("." + std::to_string(tensor.layer) + ".");
  return name.append(tensor.module).append(tensor.is_bias ? ".bias" : ".weight");
}

bool is_transposed(const ModelSpec& model, const TensorSpec& tensor) {
  return names_of(model).transposed && tensor.is_matrix && tensor.layer != kNoLayer;
}

std::int64_t parameter_count(const ModelSpec& model) {
  return count_of(embedding_tensors(model)) + count_of(head_tensors(model)) +
         model.sum_over_layers([&](int layer) { return count_of(layer_tensors(model, layer)); });
}

std::int64_t matmul_weights(const ModelSpec& model, int layer) {
  std::int64_t count = 0;
  for (const TensorSpec& tensor : layer_tensors(model, layer))
    count += tensor.is_matrix ? tensor.count() : 0;
  return count;
}

// What comes out of a column-parallel projection, and what goes into a row-parallel one.
std::int64_t inner_activations(const ModelSpec& model, int layer) {
  std::int64_t count = 0;
  for (const TensorSpec& tensor : layer_tensors(model, layer)) {
    if (tensor.is_matrix) count += tensor.split == Split::outputs ? tensor.rows : tensor.columns;
  }
  return count;
}

double flops_per_token(const ModelSpec& model, int seq) {
  const std::int64_t weights = model.sum_over_layers([&](int layer) {
    return matmul_weights(model, layer);
  }) + std::int64_t{model.width} * model.vocab;
  const std::int64_t queries =
      model.sum_over_layers([&](int layer) { return model.layer(layer).attention.query_width(); });
  return 6.0 * static_cast<double>(weights) + 12.0 * static_cast<double>(queries) * seq;
}

}  // namespace parorch
