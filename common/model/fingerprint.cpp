#include "common/model/fingerprint.hpp"

#include <nlohmann/json.hpp>

namespace parorch {
namespace {

/// Named one by one, so that a member added to ModelSpec orphans no checkpoint.
class SettingList {
 public:
  template <class Value>
  void add(const char* name, const Value& value, const Value& usual = Value()) {
    if (value != usual) text_.append(" ").append(name).append("=").append(Json(value).dump());
  }

  void add_rotary(const RotarySpec& rotary, const RotarySpec& first) {
    add("theta", rotary.theta, first.theta);
    add("unrotated", rotary.unrotated);
    if (!rotary.scaling) return add("unscaled", first.scaling.has_value());
    const RopeScaling& rope = *rotary.scaling;
    if (rope.type == RopeType::llama3 && rotary.scaling == first.scaling) return;
    add("rope", Json::array({rope.type, rope.factor, rope.low_freq_factor, rope.high_freq_factor,
                             rope.original_positions, rope.attention_factor, rope.beta_fast,
                             rope.beta_slow, rope.truncate, rope.short_factor, rope.long_factor}));
  }

  void add_experts(const ExpertsSpec& e) {
    add("experts", Json::array({e.count, e.top_k, e.width, e.activation, e.bias, e.router_bias,
                                e.sigmoid, e.selection_bias, e.groups, e.top_groups, e.normalize,
                                e.scale, e.shared_gate}));
  }

  void add_layer(const LayerSpec& layer, const LayerSpec& first, bool learned_positions) {
    const AttentionSpec& attention = layer.attention;
    const FeedForwardSpec& mlp = layer.feed_forward;
    add("norm", layer.norm.kind, learned_positions ? NormKind::layer_norm : NormKind::rms_norm);
    add("eps", layer.norm.eps, first.norm.eps);
    add("zero_centered", layer.norm.zero_centered);
    add("heads", attention.heads, first.attention.heads);
    add("kv_heads", attention.kv_heads, first.attention.kv_heads);
    add("head_dim", attention.head_dim, first.attention.head_dim);
    add("qkv_bias", attention.qkv_bias, learned_positions);
    add("out_bias", attention.out_bias, learned_positions);
    add("rotary", attention.rotary.has_value(), !learned_positions);
    if (attention.rotary)
      add_rotary(*attention.rotary, first.attention.rotary.value_or(RotarySpec()));
    add("window", attention.window);
    add("scale", attention.scale);
    add("soft_cap", attention.soft_cap);
    add("qk_norm", attention.qk_norm);
    add("sinks", attention.sinks);
    add("value_dim", attention.value_dim);
    if (const auto& latent = attention.latent) {
      add("latent", Json::array({latent->query_rank, latent->kv_rank, latent->rope_dim,
                                 latent->interleaved, latent->norm_eps}));
    }
    if (layer.experts) add_experts(*layer.experts);
    add("mlp_width", mlp.width, first.feed_forward.width);
    add("activation", mlp.activation, learned_positions ? Activation::gelu_tanh : Activation::silu);
    add("gated", mlp.gated, !learned_positions);
    add("up_bias", mlp.up_bias, learned_positions);
    add("down_bias", mlp.down_bias, learned_positions);
    add("pre_norm", layer.pre_norm, true);
    add("post_norm", layer.post_norm);
    add("parallel_residual", layer.parallel_residual);
    add("residual_scale", layer.residual_scale, 1.0);
  }

  std::string take() { return std::move(text_); }

 private:
  std::string text_;
};

}  // namespace

std::string further_settings(const ModelSpec& model) {
  if (model.family == nullptr) return "";
  SettingList list;
  for (int index = 0; index < std::ssize(model.layer_pattern); ++index) {
    list.add("layer", index);
    list.add_layer(model.layer(index), model.layer(0), model.learned_positions);
  }
  list.add("embedding_scale", model.embedding_scale, 1.0);
  list.add("logit_scale", model.logit_scale, 1.0);
  list.add("logit_soft_cap", model.logit_soft_cap);
  if (const auto& lora = model.lora)
    list.add("lora", Json::array({lora->rank, lora->alpha, lora->rslora, lora->modules}));
  return list.take();
}

}  // namespace parorch
