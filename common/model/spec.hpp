// A transformer as data: what each layer computes, and at what size. Nothing that reads this needs
// to know the model's family.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/base/json.hpp"

namespace parorch {

struct Family;

enum class NormKind : std::uint8_t { layer_norm, rms_norm };

struct NormSpec {
  NormKind kind = NormKind::layer_norm;
  double eps = 1e-5;
};

/// Stretches the slow rotary frequencies, for a longer context than the original.
struct RopeScaling {
  double factor = 1;
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  int original_positions = 0;

  bool operator==(const RopeScaling&) const = default;
};

struct RotarySpec {
  double theta = 10000;
  std::optional<RopeScaling> scaling;

  bool operator==(const RotarySpec&) const = default;
};

struct AttentionSpec {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  bool qkv_bias = false;
  bool out_bias = false;
  std::optional<RotarySpec> rotary;

  [[nodiscard]] std::int64_t query_width() const { return std::int64_t{heads} * head_dim; }
  [[nodiscard]] std::int64_t key_width() const { return std::int64_t{kv_heads} * head_dim; }
};

/// `gelu` is the tanh approximation. `swiglu` has a gate projection beside the up projection.
enum class Activation : std::uint8_t { gelu, swiglu };

struct FeedForwardSpec {
  int width = 0;
  Activation activation = Activation::gelu;
  bool up_bias = false;
  bool down_bias = false;
};

/// x + attention(norm(x)), and then x + feed_forward(norm(x)).
struct LayerSpec {
  NormSpec norm;
  AttentionSpec attention;
  FeedForwardSpec feed_forward;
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

  [[nodiscard]] const LayerSpec& layer(int index) const {
    return layer_pattern[static_cast<std::size_t>(index) % layer_pattern.size()];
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

/// All of it, for the built-in worker, and back.
Json spec_json(const ModelSpec& model);
ModelSpec spec_from_json(const Json& json);

}  // namespace parorch
