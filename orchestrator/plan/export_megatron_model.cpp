// A model's architecture as Megatron-LM's arguments.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "common/base/words.hpp"
#include "orchestrator/plan/export_formats.hpp"

namespace parorch {
namespace {

class MegatronModel {
 public:
  explicit MegatronModel(const ExportJob& job)
      : job_(job), model_(job.model), attention_(model_.layer(0).attention) {}

  std::vector<std::string> arguments() && {
    using enum ModelFeature;
    job_.require_features({layer_norm, zero_centered_norm, learned_positions, partial_rotary,
                           unrotated_layers, qkv_bias, other_bias, own_head_size, window,
                           head_qk_norm, sinks, latent, gelu_mlp, clamped_swiglu, experts});
    add("--num-layers", model_.layers);
    add("--hidden-size", model_.width);
    add("--vocab-size", model_.vocab);
    add("--max-position-embeddings", model_.positions);
    if (!model_.tied) add("--untie-embeddings-and-output-weights");
    const NormSpec& norm = model_.layer(0).norm;
    add("--normalization", norm.kind == NormKind::rms_norm ? "RMSNorm" : "LayerNorm");
    add("--norm-epsilon", norm.eps);
    if (norm.zero_centered) add("--apply-layernorm-1p");
    add("--init-method-std", model_.init_std);
    add("--attention-dropout 0");
    add("--hidden-dropout 0");
    add_attention();
    add_positions();
    add_mlp();
    add_biases();
    if (const LayerSpec* sparse = first_layer([](const LayerSpec& l) { return l.experts; }))
      add_experts(*sparse);
    return std::move(arguments_);
  }

 private:
  void add(const char* flag) { arguments_.emplace_back(flag); }
  template <class Value>
  void add(const char* flag, const Value& value) {
    arguments_.push_back(fmt::format("{} {}", flag, value));
  }

  void require(bool expressible, const char* what) const {
    job_.require(expressible, fmt::format("the {} of {}", what, model_.name),
                 "the fsdp and deepspeed stacks take any transformers model");
  }

  template <class Has>
  [[nodiscard]] const LayerSpec* first_layer(const Has& has) const {
    const auto found = std::ranges::find_if(model_.layer_pattern, [&](const LayerSpec& layer) {
      return static_cast<bool>(has(layer));
    });
    return found == model_.layer_pattern.end() ? nullptr : &*found;
  }

  /// Adds a list with 1 for each layer that `has`, unless the layers are all alike in that.
  template <class Has>
  void add_layer_list(const char* flag, const Has& has) {
    std::vector<std::string> marks;
    for (int i = 0; i < model_.layers; ++i) marks.emplace_back(has(model_.layer(i)) ? "1" : "0");
    if (std::ranges::count(marks, marks.front()) < model_.layers)
      add(flag, "[" + joined(marks, ",") + "]");
  }

  void add_attention() {
    add("--num-attention-heads", attention_.heads);
    if (attention_.kv_heads != attention_.heads) {
      add("--group-query-attention");
      add("--num-query-groups", attention_.kv_heads);
    }
    if (const auto& latent = attention_.latent) {
      add("--multi-latent-attention");
      if (latent->query_rank > 0) add("--q-lora-rank", latent->query_rank);
      add("--kv-lora-rank", latent->kv_rank);
      add("--qk-head-dim", attention_.head_dim - latent->rope_dim);
      add("--qk-pos-emb-head-dim", latent->rope_dim);
      add("--v-head-dim", attention_.value_size());
    }
    add("--kv-channels", attention_.value_size());
    if (attention_.latent || attention_.qk_norm == QkNorm::per_head) add("--qk-layernorm");
    if (attention_.sinks) add("--softmax-type learnable");
    const auto slides = [](const LayerSpec& layer) { return layer.attention.window > 0; };
    if (const LayerSpec* sliding = first_layer(slides)) {
      add("--window-size", fmt::format("{},0", sliding->attention.window - 1));
      add_layer_list("--window-attn-skip-freq", slides);
    }
  }

  void add_positions() {
    if (model_.learned_positions) return add("--position-embedding-type learned_absolute");
    const LayerSpec* rotated = first_layer([](const LayerSpec& l) { return l.attention.rotary; });
    if (rotated == nullptr) return add("--position-embedding-type none");
    const RotarySpec& rotary = *rotated->attention.rotary;
    const bool yarn = rotary.scaling && rotary.scaling->type == RopeType::yarn;
    add("--position-embedding-type", yarn && !attention_.latent ? "yarn" : "rope");
    if (attention_.latent) add("--rope-type", yarn ? "yarn" : "rope");
    add("--rotary-base", std::llround(rotary.theta));
    if (rotary.unrotated > 0 && !attention_.latent)
      add("--rotary-percent", 1 - 1.0 * rotary.unrotated / attention_.head_dim);
    add_layer_list("--no-rope-freq", [](const LayerSpec& l) { return !l.attention.rotary; });
    if (rotary.scaling) add_rope_scaling(*rotary.scaling);
  }

  void add_rope_scaling(const RopeScaling& scaling) {
    constexpr const char* kWhat = "rotary scaling";
    switch (scaling.type) {
      case RopeType::llama3:
        require(scaling.low_freq_factor == 1 && scaling.high_freq_factor == 4 &&
                    scaling.original_positions == 8192 && !attention_.latent,
                kWhat);
        add("--use-rope-scaling");
        add("--rope-scaling-factor", scaling.factor);
        break;
      case RopeType::linear:
        require(scaling.factor == std::round(scaling.factor) && !attention_.latent, kWhat);
        add("--rotary-seq-len-interpolation-factor", std::llround(scaling.factor));
        break;
      case RopeType::yarn:
        add_yarn(scaling);
        break;
      case RopeType::longrope:
        require(false, kWhat);
    }
  }

  void add_yarn(const RopeScaling& yarn) {
    // Megatron takes each magnitude as the m of 1 + 0.1 m ln(factor).
    const auto mscale = [&](double magnitude) {
      return fmt::format("{:.6g}",
                         yarn.factor > 1 ? 10 * (magnitude - 1) / std::log(yarn.factor) : 1);
    };
    const double all_dim =
        attention_.scale > 0 ? std::sqrt(attention_.scale * std::sqrt(attention_.head_dim)) : 1;
    add("--rotary-scaling-factor", yarn.factor);
    add("--mscale", mscale(yarn.attention_factor * all_dim));
    add("--mscale-all-dim", mscale(all_dim));
    if (attention_.latent) {
      return require(yarn.original_positions == 4096 && yarn.beta_fast == 32 && yarn.beta_slow == 1,
                     "YaRN settings");
    }
    add("--yarn-original-max-position-embeddings", yarn.original_positions);
    add("--yarn-beta-fast", yarn.beta_fast);
    add("--yarn-beta-slow", yarn.beta_slow);
    if (!yarn.truncate) add("--no-yarn-correction-range-round-to-int");
  }

  void add_mlp() {
    const LayerSpec* dense = first_layer([](const LayerSpec& layer) { return !layer.experts; });
    const LayerSpec& layer = dense != nullptr ? *dense : model_.layer(0);
    add("--ffn-hidden-size", layer.experts ? layer.experts->width : layer.feed_forward.width);
    switch (layer.experts ? layer.experts->activation : layer.feed_forward.activation) {
      case Activation::silu:
        add("--swiglu");
        break;
      case Activation::clamped_swiglu:
        add("--quick-geglu");
        add("--glu-linear-offset 1");
        add("--activation-func-clamp-value", kClampLimit);
        break;
      case Activation::gelu:  // The fused one is the tanh approximation.
        add("--no-bias-gelu-fusion");
        break;
      case Activation::gelu_tanh:
      case Activation::relu:
        break;
    }
  }

  /// Megatron has them on every linear layer, on the query, key and value, or nowhere.
  void add_biases() {
    for (const LayerSpec& layer : model_.layer_pattern) {
      const bool up = layer.experts ? layer.experts->bias : layer.feed_forward.up_bias;
      const bool down = layer.experts ? layer.experts->router_bias : layer.feed_forward.down_bias;
      require(up == attention_.out_bias && down == up && (attention_.qkv_bias || !up), "biases");
    }
    if (attention_.out_bias) return;
    add("--disable-bias-linear");
    if (attention_.qkv_bias) add("--add-qkv-bias");
  }

  void add_experts(const LayerSpec& layer) {
    const ExpertsSpec& experts = *layer.experts;
    add("--num-experts", experts.count);
    add("--moe-router-topk", experts.top_k);
    add("--moe-ffn-hidden-size", experts.width);
    add_layer_list("--moe-layer-freq", [](const LayerSpec& l) { return l.experts.has_value(); });
    if (layer.feed_forward.width > 0) {
      add("--moe-shared-expert-intermediate-size", layer.feed_forward.width);
      if (experts.shared_gate) add("--moe-shared-expert-gate");
    }
    add("--moe-router-dtype fp32");
    // Megatron normalizes the chosen scores, unless it takes the softmax before it chooses.
    require(experts.normalize ? experts.top_k > 1 : !experts.sigmoid, "router");
    if (experts.sigmoid) add("--moe-router-score-function sigmoid");
    if (!experts.normalize) add("--moe-router-pre-softmax");
    if (experts.selection_bias) add("--moe-router-enable-expert-bias");
    if (experts.scale != 1) add("--moe-router-topk-scaling-factor", experts.scale);
    if (experts.groups > 1) {
      add("--moe-router-num-groups", experts.groups);
      add("--moe-router-group-topk", experts.top_groups);
    }
    if (experts.bias) add("--no-bias-dropout-fusion");  // As Megatron's own gpt-oss recipes do.
  }

  const ExportJob& job_;
  const ModelSpec& model_;
  const AttentionSpec& attention_;
  std::vector<std::string> arguments_;
};

}  // namespace

std::vector<std::string> megatron_model_arguments(const ExportJob& job) {
  return MegatronModel(job).arguments();
}

}  // namespace parorch
