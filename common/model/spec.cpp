#include "common/model/spec.hpp"

#include <nlohmann/json.hpp>

#include "common/model/family.hpp"

namespace parorch {
namespace {

/// Each part's members, which serves both directions.
template <class Spec>
auto members_of(Spec& s) {
  using Type = std::remove_const_t<Spec>;
  if constexpr (std::is_same_v<Type, NormSpec>) {
    return std::tie(s.kind, s.eps, s.zero_centered);
  } else if constexpr (std::is_same_v<Type, RopeScaling>) {
    return std::tie(s.factor, s.low_freq_factor, s.high_freq_factor, s.original_positions, s.type,
                    s.attention_factor, s.beta_fast, s.beta_slow, s.truncate, s.short_factor,
                    s.long_factor);
  } else if constexpr (std::is_same_v<Type, RotarySpec>) {
    return std::tie(s.theta, s.scaling, s.unrotated);
  } else if constexpr (std::is_same_v<Type, AttentionSpec>) {
    return std::tie(s.heads, s.kv_heads, s.head_dim, s.qkv_bias, s.out_bias, s.rotary, s.window,
                    s.scale, s.soft_cap, s.qk_norm, s.sinks, s.latent, s.value_dim);
  } else if constexpr (std::is_same_v<Type, LatentSpec>) {
    return std::tie(s.query_rank, s.kv_rank, s.rope_dim, s.interleaved, s.norm_eps);
  } else if constexpr (std::is_same_v<Type, ExpertsSpec>) {
    return std::tie(s.count, s.top_k, s.width, s.activation, s.bias, s.router_bias, s.sigmoid,
                    s.selection_bias, s.groups, s.top_groups, s.normalize, s.scale, s.shared_gate);
  } else if constexpr (std::is_same_v<Type, FeedForwardSpec>) {
    return std::tie(s.width, s.activation, s.gated, s.up_bias, s.down_bias);
  } else if constexpr (std::is_same_v<Type, LayerSpec>) {
    return std::tie(s.norm, s.attention, s.feed_forward, s.pre_norm, s.post_norm,
                    s.parallel_residual, s.residual_scale, s.experts);
  } else if constexpr (std::is_same_v<Type, LoraSpec>) {
    return std::tie(s.rank, s.alpha, s.rslora, s.modules, s.weight_file);
  } else {
    return std::tie(s.name, s.family, s.layers, s.layer_pattern, s.final_norm, s.width, s.vocab,
                    s.positions, s.learned_positions, s.pad_id, s.tied, s.init_std,
                    s.scaled_residual_init, s.weight_files, s.embedding_scale, s.logit_scale,
                    s.logit_soft_cap, s.lora, s.multimodal, s.quantized, s.prediction_layers);
  }
}

template <class Value>
constexpr bool kIsPlain =
    std::is_arithmetic_v<Value> || std::is_enum_v<Value> || std::is_same_v<Value, std::string>;

template <class Value>
Json written(const Value& value) {
  Json json = Json::array();
  if constexpr (kIsPlain<Value>) {
    json = value;
  } else if constexpr (std::is_pointer_v<Value>) {
    json = value == nullptr ? "" : value->model_type;
  } else if constexpr (requires { value.has_value(); }) {
    json = value ? written(*value) : Json();
  } else if constexpr (requires { value.begin(); }) {
    for (const auto& item : value) json.push_back(written(item));
  } else {
    std::apply([&](const auto&... each) { (json.push_back(written(each)), ...); },
               members_of(value));
  }
  return json;
}

template <class Value>
void read_into(const Json& json, Value& value) {
  if constexpr (kIsPlain<Value>) {
    json.get_to(value);
  } else if constexpr (std::is_pointer_v<Value>) {
    value = find_family(json.get<std::string>());
  } else if constexpr (requires { value.has_value(); }) {
    if (!json.is_null()) read_into(json, value.emplace());
  } else if constexpr (requires { value.begin(); }) {
    value.clear();
    for (const Json& item : json) read_into(item, value.emplace_back());
  } else {
    std::size_t next = 0;
    std::apply([&](auto&... each) { (read_into(json.at(next++), each), ...); }, members_of(value));
  }
}

}  // namespace

void to_json(Json& json, const ModelSpec& model) {
  const LayerSpec& first = model.layer(0);
  const RotarySpec rotary = first.attention.rotary.value_or(RotarySpec());
  json = {{"family", model.family == nullptr ? "" : model.family->model_type},
          {"name", model.name},
          {"layers", model.layers},
          {"heads", first.attention.heads},
          {"kv_heads", first.attention.kv_heads},
          {"head_dim", first.attention.head_dim},
          {"width", model.width},
          {"mlp_width", first.feed_forward.width},
          {"vocab", model.vocab},
          {"positions", model.positions},
          {"pad_id", model.pad_id},
          {"tied", model.tied},
          {"norm_eps", first.norm.eps},
          {"init_std", model.init_std},
          {"rope_theta", rotary.theta},
          {"weight_files", model.weight_files}};
  if (const auto& rope = rotary.scaling; rope && rope->type == RopeType::llama3) {
    json["rope_scaling"] = {rope->factor, rope->low_freq_factor, rope->high_freq_factor,
                            rope->original_positions};
  }
}

Json spec_json(const ModelSpec& model) { return written(model); }

ModelSpec spec_from_json(const Json& json) {
  ModelSpec model;
  read_into(json, model);
  return model;
}

}  // namespace parorch
