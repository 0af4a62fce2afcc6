// The shape of a transformer, from a preset or a Hugging Face folder.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/base/json.hpp"

namespace parorch {

/// gpt2: LayerNorm, learned positions, biases, tanh GELU. llama: RMSNorm, rotary, SwiGLU, no bias.
enum class Family : std::uint8_t { gpt2, llama };

/// Llama 3's stretching of the slow rotary frequencies.
struct RopeScaling {
  double factor = 1;
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  int original_positions = 0;
};

struct ModelSpec {
  std::string name;
  Family family = Family::gpt2;
  int layers = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int width = 0;
  int mlp_width = 0;
  int vocab = 0;
  int positions = 0;  ///< Rows of GPT-2's position table, or the longest sequence of a Llama.
  int pad_id = -1;    ///< The embedding row that gets no gradient from lookups; -1 for none.
  bool tied = true;
  double norm_eps = 1e-5;
  double init_std = 0.02;
  double rope_theta = 10000;
  std::optional<RopeScaling> rope_scaling;
  std::vector<std::string> weight_files;  ///< Absolute safetensors paths; none for random weights.
};

std::vector<std::string> preset_names();

/// In any letter case. A GPT-2 preset's `positions` is its default seq; resolving a config sets it.
std::optional<ModelSpec> find_preset(const std::string& name);

/// A preset in any letter case, a folder, or a config.json. Throws InputError.
ModelSpec load_model(const std::string& name_or_path);

/// Of the whole model, without padding, tied weights once.
std::int64_t parameter_count(const ModelSpec& model);

void to_json(Json& json, const ModelSpec& model);
void from_json(const Json& json, ModelSpec& model);

}  // namespace parorch
