// Tells which ModelFeatures a model has, so that no format leaves one out unnoticed.
#include <fmt/format.h>

#include <algorithm>

#include "common/base/words.hpp"
#include "orchestrator/plan/export_formats.hpp"

namespace parorch {
namespace {

struct FeatureUse {
  ModelFeature feature;
  const char* name;
  bool used;
};

std::vector<FeatureUse> feature_uses(const ModelSpec& model, const LayerSpec& layer) {
  using enum ModelFeature;
  const AttentionSpec& attention = layer.attention;
  const FeedForwardSpec& mlp = layer.feed_forward;
  const RotarySpec rotary = attention.rotary.value_or(RotarySpec());
  const bool gated = layer.experts || mlp.gated;
  const Activation activation = layer.experts ? layer.experts->activation : mlp.activation;
  const bool gelu =
      !gated && (activation == Activation::gelu || activation == Activation::gelu_tanh);
  const bool clamped = activation == Activation::clamped_swiglu;
  const bool own_rotary = std::ranges::any_of(model.layer_pattern, [&](const LayerSpec& other) {
    return attention.rotary && other.attention.rotary && other.attention.rotary != rotary;
  });
  return {
      {layer_norm, "LayerNorm", layer.norm.kind == NormKind::layer_norm},
      {zero_centered_norm, "zero-centered norms", layer.norm.zero_centered},
      {post_norm, "norms after its branches", layer.post_norm || !layer.pre_norm},
      {parallel_residual, "a parallel residual", layer.parallel_residual},
      {multipliers, "multipliers of embeddings, scores, residuals or logits",
       model.embedding_scale != 1 || model.logit_scale != 1 || layer.residual_scale != 1 ||
           (attention.scale != 0 && !attention.latent)},
      {soft_cap, "soft caps", attention.soft_cap != 0 || model.logit_soft_cap != 0},
      {learned_positions, "learned positions", model.learned_positions},
      {partial_rotary, "partial rotary embeddings", rotary.unrotated > 0 && !attention.latent},
      {unrotated_layers, "layers without positions", !attention.rotary && !model.learned_positions},
      {mixed_rotary, "rotary embeddings that differ by layer", own_rotary},
      {longrope, "LongRoPE", rotary.scaling && rotary.scaling->type == RopeType::longrope},
      {qkv_bias, "query, key and value biases", attention.qkv_bias},
      {other_bias, "output or MLP biases",
       attention.out_bias || mlp.up_bias || mlp.down_bias ||
           (layer.experts && layer.experts->bias)},
      {own_head_size, "heads that do not add up to its width",
       attention.query_width() != model.width},
      {window, "a sliding window", attention.window > 0},
      {head_qk_norm, "query-key norms", attention.qk_norm == QkNorm::per_head},
      {wide_qk_norm, "query-key norms over all heads", attention.qk_norm == QkNorm::all_heads},
      {sinks, "attention sinks", attention.sinks},
      {latent, "latent attention", attention.latent.has_value()},
      {gelu_mlp, "a GELU MLP", gelu},
      {clamped_swiglu, "a clamped SwiGLU", clamped},
      {other_mlp, "an MLP that is neither GELU nor SwiGLU",
       !gelu && !clamped && !(gated && activation == Activation::silu)},
      {experts, "experts", layer.experts.has_value()}};
}

}  // namespace

void ExportJob::require_features(std::initializer_list<ModelFeature> known) const {
  std::vector<std::string> unknown;
  for (const LayerSpec& layer : model.layer_pattern) {
    for (const auto& [feature, name, used] : feature_uses(model, layer)) {
      if (used && std::ranges::count(known, feature) + std::ranges::count(unknown, name) == 0)
        unknown.emplace_back(name);
    }
  }
  require(unknown.empty(), fmt::format("{}, which has {}", model.name, joined(unknown)),
          "the fsdp and deepspeed stacks take any transformers model");
}

}  // namespace parorch
