// A transformer as data: what each layer computes, and at what size. Nothing that reads this needs
// to know the model's family.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/base/activation.hpp"
#include "common/base/json.hpp"

namespace parorch {

struct Family;

enum class NormKind : std::uint8_t { layer_norm, rms_norm };

struct NormSpec {
  NormKind kind = NormKind::layer_norm;
  double eps = 1e-5;
  bool zero_centered = false;  ///< It scales by 1 + weight, and the weight starts at 0.

  bool operator==(const NormSpec&) const = default;
};

enum class RopeType : std::uint8_t { llama3, linear, yarn, longrope };

/// Stretches the rotary frequencies, for a longer context than the original. The members are
/// transformers' `rope_parameters`.
struct RopeScaling {
  double factor = 1;
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  int original_positions = 0;
  RopeType type = RopeType::llama3;
  double attention_factor = 1;  ///< Multiplies the cosines and sines.
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;
  /// LongRoPE divides each frequency by its own: the long one if seq exceeds `original_positions`.
  std::vector<double> short_factor, long_factor;

  bool operator==(const RopeScaling&) const = default;
};

struct RotarySpec {
  double theta = 10000;
  std::optional<RopeScaling> scaling;
  int unrotated = 0;  ///< Partial rotary leaves so many of a head's last elements as they are.

  bool operator==(const RotarySpec&) const = default;
};

/// An RMSNorm of queries and keys before they are rotated, with the layer's `norm` settings: over
/// each head, with one weight for all heads, or over all heads at once.
enum class QkNorm : std::uint8_t { none, per_head, all_heads };

/// Multi-head latent attention: queries, keys and values come from low-rank projections with an
/// RMSNorm between. Only the last `rope_dim` elements of a head are rotated, and all heads share
/// that part of the key. The layer's RotarySpec has the others as `unrotated`.
struct LatentSpec {
  int query_rank = 0;  ///< 0 where the queries are projected directly.
  int kv_rank = 0;
  int rope_dim = 0;
  bool interleaved = true;  ///< Neighbours are rotated together, not the two halves.
  double norm_eps = 1e-6;

  bool operator==(const LatentSpec&) const = default;
};

struct AttentionSpec {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  bool qkv_bias = false;
  bool out_bias = false;
  std::optional<RotarySpec> rotary;
  int window = 0;       ///< A query sees so many keys, its own among them; 0 for all before it.
  double scale = 0;     ///< Of the scores; 0 for 1 / √head_dim.
  double soft_cap = 0;  ///< A scaled score s becomes soft_cap × tanh(s / soft_cap); 0 for none.
  QkNorm qk_norm = QkNorm::none;
  bool sinks = false;  ///< Each head has a learned score that joins the softmax and has no value.
  std::optional<LatentSpec> latent;
  int value_dim = 0;  ///< Only with `latent`; 0 for head_dim.

  [[nodiscard]] int value_size() const { return value_dim > 0 ? value_dim : head_dim; }
  [[nodiscard]] std::int64_t out_width() const { return std::int64_t{heads} * value_size(); }
  [[nodiscard]] std::int64_t query_width() const { return std::int64_t{heads} * head_dim; }
  [[nodiscard]] std::int64_t key_width() const { return std::int64_t{kv_heads} * head_dim; }
  /// The most keys that a query sees.
  [[nodiscard]] int keys_seen(int seq) const { return window > 0 ? std::min(window, seq) : seq; }

  bool operator==(const AttentionSpec&) const = default;
};

struct FeedForwardSpec {
  int width = 0;
  Activation activation = Activation::gelu_tanh;
  bool gated = false;  ///< activation(gate(x)) × up(x), as in SwiGLU and GeGLU.
  bool up_bias = false;
  bool down_bias = false;

  bool operator==(const FeedForwardSpec&) const = default;
};

/// A mixture of experts: each token goes through `top_k` of `count` gated feed-forward networks.
struct ExpertsSpec {
  int count = 0;
  int top_k = 0;
  int width = 0;
  Activation activation = Activation::silu;
  bool bias = false;         ///< On the experts' projections.
  bool router_bias = false;  ///< On the router's logits.
  bool sigmoid = false;      ///< A score is its logit's sigmoid, not the logits' softmax.
  /// Is added to the scores only to choose. It is a buffer: no parameter, and it does not train.
  bool selection_bias = false;
  /// Only experts of the `top_groups` groups whose two best scores sum highest are chosen.
  int groups = 1;
  int top_groups = 1;
  bool normalize = false;    ///< The chosen scores are divided by their sum.
  double scale = 1;          ///< And then multiplied by this, to weigh the experts' outputs.
  bool shared_gate = false;  ///< A sigmoid of the token weighs the shared expert's output.

  bool operator==(const ExpertsSpec&) const = default;
};

/// Two branches, attention and then the feed-forward network. Each gives
/// x + residual_scale × post_norm(branch(pre_norm(x))).
struct LayerSpec {
  NormSpec norm;
  AttentionSpec attention;
  FeedForwardSpec feed_forward;
  bool pre_norm = true;
  bool post_norm = false;
  bool parallel_residual = false;  ///< Both branches read the layer's input.
  double residual_scale = 1;
  /// With them, `feed_forward` is the shared expert, gated and without biases, or has width 0. The
  /// layer then has a norm before each branch and none after, and no `residual_scale`.
  std::optional<ExpertsSpec> experts;

  bool operator==(const LayerSpec&) const = default;
};

/// Only low-rank adapters train: each of `modules` gains scale() × B · A wherever it is.
struct LoraSpec {
  int rank = 0;
  double alpha = 0;
  bool rslora = false;
  std::vector<std::string> modules;  ///< As the family's ModuleNames has them.
  std::string weight_file;           ///< An absolute safetensors path; empty for a new adapter.

  [[nodiscard]] double scale() const { return alpha / (rslora ? std::sqrt(rank) : rank); }
};

struct ModelSpec {
  std::string name;
  const Family* family = nullptr;  ///< For its tensors' names. Null for a model known by name only.
  int layers = 0;
  /// It repeats through the layers: one entry if all are alike, two if they alternate, or one each.
  std::vector<LayerSpec> layer_pattern = {LayerSpec{}};
  NormSpec final_norm;
  int width = 0;
  int vocab = 0;
  int positions = 0;  ///< The longest sequence.
  bool learned_positions = false;
  int pad_id = -1;  ///< The embedding row that gets no gradient from lookups; -1 for none.
  bool tied = true;
  double init_std = 0.02;
  /// The projections into the residual stream start √(2 × layers) times smaller.
  bool scaled_residual_init = false;
  std::vector<std::string> weight_files;  ///< Absolute safetensors paths; none for random weights.
  double embedding_scale = 1;
  double logit_scale = 1;
  double logit_soft_cap = 0;  ///< As attention's, after `logit_scale`.
  std::optional<LoraSpec> lora;
  bool multimodal = false;    ///< It is the language model of a larger one, whose files it reads.
  bool quantized = false;     ///< So its weights are not read, and `weight_files` is empty.
  int prediction_layers = 0;  ///< For multi-token prediction, after the last; they are not read.
  std::vector<std::string> notes;  ///< What a user should know about how the config was read.

  [[nodiscard]] const LayerSpec& layer(int index) const {
    return layer_pattern[static_cast<std::size_t>(index) % layer_pattern.size()];
  }

  [[nodiscard]] bool has_experts() const {
    return std::ranges::any_of(layer_pattern,
                               [](const LayerSpec& l) { return l.experts.has_value(); });
  }

  /// Of `count(index)` over all layers; it is called once for each entry of the pattern.
  template <class Count>
  [[nodiscard]] std::int64_t sum_over_layers(const Count& count) const {
    const int period = static_cast<int>(layer_pattern.size());
    std::int64_t sum = 0;
    for (int index = 0; index < std::min(period, layers); ++index)
      sum += count(index) * ((layers - index - 1) / period + 1);
    return sum;
  }
};

/// The `model` that outside programs read, and that placeholders and a record's `inputs` follow
/// from, so its fields stay. It has the first layer's sizes.
void to_json(Json& json, const ModelSpec& model);

/// All of it, for the built-in engine, and back.
Json spec_json(const ModelSpec& model);
ModelSpec spec_from_json(const Json& json);

}  // namespace parorch
