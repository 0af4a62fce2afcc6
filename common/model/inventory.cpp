#include "common/model/inventory.hpp"

#include <fmt/format.h>

#include <array>
#include <cmath>
#include <span>
#include <utility>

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
    add({.role = role, .module = module, .rows = model_.width, .mean = unit_of(spec)});
    if (spec.kind == NormKind::layer_norm) bias(role, module, model_.width, Split::none);
  }

  void qk_norm(std::string_view module, std::int64_t rows, const NormSpec& spec) {
    add({.role = Role::qk_norm,
         .module = module,
         .rows = rows,
         .mean = unit_of(spec),
         .partial_gradient = true});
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

  /// Has the projections that share a stored tensor take turns in it, `rows` at a time.
  void interleave(Role role, std::int64_t rows) {
    for (TensorSpec& tensor : tensors_) {
      if (tensor.role != role) continue;
      tensor.first_stored_row = tensor.first_stored_row / tensor.rows * rows;
      tensor.interleaved_rows = rows;
    }
  }

  /// An A for each adapted module, and then a B for each of its projections. They start as PEFT's:
  /// A with the deviation of PyTorch's linear layers, and B at zero.
  void adapt(Role role, const LoraSpec& lora) {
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
      b.split = by_inputs ? Split::none : Split::outputs;
      b.deviation = 0;
      b.adapter = Adapter::b;
      b.frozen = false;
      b.partial_gradient = by_inputs;
      b.first_output = first_output;
      b.first_a_row = (std::ssize(as) - 1) * lora.rank;
    }
    for (const auto* matrices : {&as, &bs})
      tensors_.insert(tensors_.end(), matrices->begin(), matrices->end());
  }

  std::vector<TensorSpec> take() { return std::move(tensors_); }

 private:
  static float unit_of(const NormSpec& spec) { return spec.zero_centered ? 0 : 1; }

  void add(TensorSpec tensor) {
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
    tensors_.push_back(tensor);
  }

  const ModelSpec& model_;
  int layer_;
  std::vector<TensorSpec> tensors_;
};

/// The elements of the tensors that are adapters, or of those that are not.
std::int64_t count_of(const std::vector<TensorSpec>& tensors, bool adapters = false) {
  std::int64_t count = 0;
  for (const TensorSpec& tensor : tensors)
    count += (tensor.adapter != Adapter::none) == adapters ? tensor.count() : 0;
  return count;
}

bool is_base_matrix(const TensorSpec& tensor) {
  return tensor.is_matrix && tensor.adapter == Adapter::none;
}

/// What one branch has on the residual stream's side.
struct BranchVectors {
  Role norm, bias, post_norm;
  std::string_view norm_module, out_module, post_norm_module;
  bool has_bias;
};

void list_vectors(TensorList& list, const LayerSpec& layer, std::int64_t width,
                  const BranchVectors& branch) {
  if (layer.pre_norm) list.norm(branch.norm, branch.norm_module, layer.norm);
  if (branch.has_bias)
    list.bias(bias_follows_norm(layer) ? branch.norm : branch.bias, branch.out_module, width,
              Split::none);
  if (layer.post_norm) list.norm(branch.post_norm, branch.post_norm_module, layer.norm);
}

std::string in_short(std::int64_t count) {
  const auto value = static_cast<double>(count);
  if (value >= 999.5e6) return fmt::format("{:.2f}B", value / 1e9);
  return value >= 1e6 ? fmt::format("{:.1f}M", value / 1e6) : std::to_string(count);
}

}  // namespace

bool bias_follows_norm(const LayerSpec& layer) {
  return layer.norm.kind == NormKind::layer_norm && layer.pre_norm && !layer.post_norm &&
         !layer.parallel_residual && layer.residual_scale == 1;
}

std::vector<TensorSpec> layer_tensors(const ModelSpec& model, int layer) {
  const ModuleNames& names = names_of(model);
  const LayerSpec& spec = model.layer(layer);
  const AttentionSpec& attention = spec.attention;
  const FeedForwardSpec& mlp = spec.feed_forward;
  const std::int64_t width = model.width;
  const auto residual_scale =
      static_cast<float>(model.scaled_residual_init ? 1 / std::sqrt(2.0 * model.layers) : 1);
  const std::array qkv = {std::pair(names.query, attention.query_width()),
                          std::pair(names.key, attention.key_width()),
                          std::pair(names.value, attention.key_width())};
  const std::array ups = {names.gate, names.up};
  const auto mlp_inputs = std::span(ups).last(mlp.gated ? 2 : 1);

  TensorList list(model, layer);
  list_vectors(
      list, spec, width,
      {Role::attention_norm, Role::attention_out_bias, Role::attention_post_norm,
       names.attention_norm, names.attention_out, names.attention_post_norm, attention.out_bias});
  list_vectors(list, spec, width,
               {Role::mlp_norm, Role::mlp_out_bias, Role::mlp_post_norm, names.mlp_norm, names.down,
                names.mlp_post_norm, mlp.down_bias});
  if (attention.qk_norm != QkNorm::none) {
    const bool per_head = attention.qk_norm == QkNorm::per_head;
    list.qk_norm(names.query_norm, per_head ? attention.head_dim : attention.query_width(),
                 spec.norm);
    list.qk_norm(names.key_norm, per_head ? attention.head_dim : attention.key_width(), spec.norm);
  }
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
  for (const Role role : {Role::qkv, Role::qkv_bias}) {
    if (names.interleaved_qkv) list.interleave(role, attention.head_dim);
  }
  for (const Role role : {Role::qkv, Role::attention_out, Role::mlp_in, Role::mlp_out}) {
    if (model.lora) list.adapt(role, *model.lora);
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
  name.append(tensor.module);
  if (tensor.adapter != Adapter::none)
    name.append(tensor.adapter == Adapter::a ? ".lora_A" : ".lora_B");
  return name.append(tensor.is_bias ? ".bias" : ".weight");
}

bool is_transposed(const ModelSpec& model, const TensorSpec& tensor) {
  return names_of(model).transposed && is_base_matrix(tensor) && tensor.layer != kNoLayer;
}

std::int64_t parameter_count(const ModelSpec& model) {
  return count_of(embedding_tensors(model)) + count_of(head_tensors(model)) +
         model.sum_over_layers([&](int layer) { return count_of(layer_tensors(model, layer)); });
}

std::int64_t trainable_count(const ModelSpec& model) {
  if (!model.lora) return parameter_count(model);
  return model.sum_over_layers(
      [&](int layer) { return count_of(layer_tensors(model, layer), true); });
}

std::string describe(const ModelSpec& model) {
  std::string text =
      fmt::format("{}: {}, {} parameters, {} layers, width {}", model.name, model.family->title,
                  in_short(parameter_count(model)), model.layers, model.width);
  if (model.lora)
    text += fmt::format("; LoRA of rank {} trains {}", model.lora->rank,
                        in_short(trainable_count(model)));
  return text;
}

std::int64_t matmul_weights(const ModelSpec& model, int layer) {
  std::int64_t count = 0;
  for (const TensorSpec& tensor : layer_tensors(model, layer))
    count += is_base_matrix(tensor) ? tensor.count() : 0;
  return count;
}

// What comes out of a column-parallel projection, and what goes into a row-parallel one.
std::int64_t inner_activations(const ModelSpec& model, int layer) {
  const AttentionSpec& attention = model.layer(layer).attention;
  std::int64_t count =
      attention.qk_norm == QkNorm::none ? 0 : attention.query_width() + attention.key_width();
  for (const TensorSpec& tensor : layer_tensors(model, layer)) {
    if (is_base_matrix(tensor))
      count += tensor.split == Split::outputs ? tensor.rows : tensor.columns;
  }
  return count;
}

double flops_per_token(const ModelSpec& model, int seq) {
  const std::int64_t weights = model.sum_over_layers([&](int layer) {
    return matmul_weights(model, layer);
  }) + std::int64_t{model.width} * model.vocab;
  const std::int64_t scores = model.sum_over_layers([&](int layer) {
    const AttentionSpec& attention = model.layer(layer).attention;
    return attention.query_width() * attention.keys_seen(seq);
  });
  // A frozen weight has no gradient.
  const std::int64_t matmuls = model.lora ? 4 * weights + 6 * trainable_count(model) : 6 * weights;
  return static_cast<double>(matmuls) + 12.0 * static_cast<double>(scores);
}

}  // namespace parorch
