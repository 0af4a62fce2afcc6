#include "common/model/inventory.hpp"

#include <fmt/format.h>

#include <array>
#include <cmath>
#include <span>

#include "common/model/family.hpp"
#include "common/model/tensor_list.hpp"

namespace parorch {
namespace {

const ModuleNames& names_of(const ModelSpec& model) {
  static const ModuleNames unnamed;
  return model.family == nullptr ? unnamed : model.family->names;
}

bool is_parameter(const TensorSpec& tensor) {
  return tensor.adapter == Adapter::none && !tensor.is_buffer;
}

template <class Count>
std::int64_t sum_of(const std::vector<TensorSpec>& tensors, Count count) {
  std::int64_t sum = 0;
  for (const TensorSpec& tensor : tensors) sum += count(tensor);
  return sum;
}

/// Of `count(tensor)` over the tensors of all layers.
template <class Count>
std::int64_t sum_in_layers(const ModelSpec& model, Count count) {
  return model.sum_over_layers(
      [&](int layer) { return sum_of(layer_tensors(model, layer), count); });
}

/// The part of a figure for all of a tensor's experts that one token has.
std::int64_t routed_share(const ModelSpec& model, const TensorSpec& tensor, std::int64_t all) {
  const std::optional<ExpertsSpec>& experts = model.layer(tensor.layer).experts;
  return experts && tensor.experts > 0 ? all / tensor.experts * experts->top_k : all;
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

void list_latent(TensorList& list, const ModelSpec& model, const AttentionSpec& attention,
                 const LatentSpec& latent) {
  const ModuleNames& names = names_of(model);
  if (latent.query_rank > 0) {
    list.matrix(Role::query_down, names.query_down, latent.query_rank, model.width, Split::none);
    list.inner_norm(Role::query_norm, names.query_norm, latent.query_rank, {});
    list.matrix(Role::query_up, names.query_up, attention.query_width(), latent.query_rank,
                Split::outputs);
  } else {
    list.matrix(Role::query_up, names.query, attention.query_width(), model.width, Split::outputs);
  }
  list.matrix(Role::kv_down, names.kv_down, latent.kv_rank + latent.rope_dim, model.width,
              Split::none);
  list.inner_norm(Role::kv_norm, names.key_norm, latent.kv_rank, {});
  const std::int64_t keys = std::int64_t{attention.heads} * (attention.head_dim - latent.rope_dim);
  list.matrix(Role::kv_up, names.kv_up, keys + attention.out_width(), latent.kv_rank,
              Split::outputs);
}

void list_experts(TensorList& list, const ModelSpec& model, const ExpertsSpec& experts) {
  const ModuleNames& names = names_of(model);
  list.matrix(Role::router, names.router, experts.count, model.width, Split::none);
  if (experts.router_bias)
    list.bias(Role::router_bias, names.router, experts.count).partial_gradient = true;
  if (experts.selection_bias) {
    TensorSpec& bias = list.bias(Role::selection_bias, names.selection_bias, experts.count);
    bias.is_buffer = bias.frozen = bias.whole_name = true;
  }
  if (experts.shared_gate)
    list.matrix(Role::shared_gate, names.shared_gate, 1, model.width, Split::none);
  const auto of_all = [&](TensorSpec& tensor) {
    tensor.experts = experts.count;
    tensor.whole_name = true;
    tensor.partial_gradient = tensor.split == Split::none;
  };
  const std::int64_t inner = std::int64_t{experts.count} * 2 * experts.width;
  const std::int64_t outer = std::int64_t{experts.count} * model.width;
  of_all(list.matrix(Role::experts_in, names.experts_in, inner, model.width, Split::outputs));
  of_all(list.matrix(Role::experts_out, names.experts_out, outer, experts.width, Split::inputs));
  if (!experts.bias) return;
  of_all(list.bias(Role::experts_in_bias, names.experts_in_bias, inner, Split::outputs));
  of_all(list.bias(Role::experts_out_bias, names.experts_out_bias, outer));
}

std::string in_short(std::int64_t count) {
  const auto value = static_cast<double>(count);
  if (value >= 999.5e6) return fmt::format("{:.2f}B", value / 1e9);
  return value >= 1e6 ? fmt::format("{:.1f}M", value / 1e6) : std::to_string(count);
}

}  // namespace

bool bias_follows_norm(const LayerSpec& layer) {
  return layer.norm.kind == NormKind::layer_norm && layer.pre_norm && !layer.post_norm &&
         !layer.experts && !layer.parallel_residual && layer.residual_scale == 1;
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
  const std::array ups = {spec.experts ? names.shared_expert_gate : names.gate,
                          spec.experts ? names.shared_expert_up : names.up};
  const auto mlp_inputs = std::span(ups).last(mlp.width == 0 ? 0 : mlp.gated ? 2 : 1);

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
    list.inner_norm(Role::qk_norm, names.query_norm,
                    per_head ? attention.head_dim : attention.query_width(), spec.norm);
    list.inner_norm(Role::qk_norm, names.key_norm,
                    per_head ? attention.head_dim : attention.key_width(), spec.norm);
  }
  for (const auto& [module, rows] : qkv) {
    if (!attention.latent) list.matrix(Role::qkv, module, rows, width, Split::outputs);
  }
  if (attention.latent) list_latent(list, model, attention, *attention.latent);
  if (attention.sinks)
    list.vector(Role::sinks, names.sinks, attention.heads, Split::outputs).whole_name = true;
  list.matrix(Role::attention_out, names.attention_out, width, attention.out_width(), Split::inputs,
              residual_scale);
  for (const auto module : mlp_inputs)
    list.matrix(Role::mlp_in, module, mlp.width, width, Split::outputs);
  if (mlp.width > 0) {
    list.matrix(Role::mlp_out, spec.experts ? names.shared_expert_down : names.down, width,
                mlp.width, Split::inputs, residual_scale);
  }
  if (spec.experts) list_experts(list, model, *spec.experts);
  for (const auto& [module, rows] : qkv) {
    if (attention.qkv_bias) list.bias(Role::qkv_bias, module, rows, Split::outputs);
  }
  for (const auto module : mlp_inputs) {
    if (mlp.up_bias) list.bias(Role::mlp_bias, module, mlp.width, Split::outputs);
  }
  for (const Role role : {Role::qkv, Role::qkv_bias}) {
    if (names.interleaved_qkv) list.interleave(role, attention.head_dim);
  }
  for (const Role role : kAdaptedRoles) {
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
  if (tensor.whole_name) return name;
  if (tensor.adapter != Adapter::none)
    name.append(tensor.adapter == Adapter::a ? ".lora_A" : ".lora_B");
  return name.append(tensor.is_bias ? ".bias" : ".weight");
}

bool is_transposed(const ModelSpec& model, const TensorSpec& tensor) {
  return names_of(model).transposed && is_base_matrix(tensor) && tensor.layer != kNoLayer;
}

std::int64_t parameter_count(const ModelSpec& model) {
  const auto count = [](const TensorSpec& tensor) {
    return is_parameter(tensor) ? tensor.count() : 0;
  };
  return sum_of(embedding_tensors(model), count) + sum_of(head_tensors(model), count) +
         sum_in_layers(model, count);
}

std::int64_t active_count(const ModelSpec& model) {
  return parameter_count(model) - sum_in_layers(model, [&](const TensorSpec& tensor) {
           return tensor.count() - routed_share(model, tensor, tensor.count());
         });
}

std::int64_t trainable_count(const ModelSpec& model) {
  if (!model.lora) return parameter_count(model);
  return sum_in_layers(model,
                       [](const TensorSpec& tensor) { return tensor.frozen ? 0 : tensor.count(); });
}

std::string describe(const ModelSpec& model) {
  std::string text =
      fmt::format("{}: {}, {} parameters, {} layers, width {}", model.name, model.family->title,
                  in_short(parameter_count(model)), model.layers, model.width);
  if (const auto experts = std::ranges::max(model.layer_pattern, {}, [](const LayerSpec& l) {
                             return l.experts.has_value();
                           }).experts)
    text += fmt::format("; {} of {} experts a token, {} active", experts->top_k, experts->count,
                        in_short(active_count(model)));
  if (model.lora)
    text += fmt::format("; LoRA of rank {} trains {}", model.lora->rank,
                        in_short(trainable_count(model)));
  return text;
}

std::int64_t matmul_weights(const ModelSpec& model, int layer) {
  return sum_of(layer_tensors(model, layer), [&](const TensorSpec& tensor) {
    return is_base_matrix(tensor) ? routed_share(model, tensor, tensor.count()) : 0;
  });
}

// What comes out of a column-parallel projection, and what goes into a row-parallel one.
std::int64_t inner_activations(const ModelSpec& model, int layer) {
  const LayerSpec& spec = model.layer(layer);
  const AttentionSpec& attention = spec.attention;
  const std::int64_t normed =
      attention.qk_norm == QkNorm::none ? 0 : attention.query_width() + attention.key_width();
  const std::int64_t permuted =
      spec.experts ? std::int64_t{2} * spec.experts->top_k * model.width : 0;
  return normed + permuted +
         sum_of(layer_tensors(model, layer), [&](const TensorSpec& tensor) -> std::int64_t {
           if (!is_base_matrix(tensor) || tensor.split == Split::none) return 0;
           return routed_share(model, tensor,
                               tensor.split == Split::outputs
                                   ? tensor.rows
                                   : tensor.columns * std::max(tensor.experts, 1));
         });
}

double flops_per_token(const ModelSpec& model, int seq) {
  const std::int64_t weights = model.sum_over_layers([&](int layer) {
    return matmul_weights(model, layer);
  }) + std::int64_t{model.width} * model.vocab;
  const std::int64_t scores = model.sum_over_layers([&](int layer) {
    const AttentionSpec& attention = model.layer(layer).attention;
    return (attention.query_width() + attention.out_width()) * attention.keys_seen(seq);
  });
  // A frozen weight has no gradient.
  const std::int64_t matmuls = model.lora ? 4 * weights + 6 * trainable_count(model) : 6 * weights;
  return static_cast<double>(matmuls) + 6.0 * static_cast<double>(scores);
}

}  // namespace parorch
