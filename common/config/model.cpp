#include "common/config/model.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "common/base/error.hpp"
#include "common/base/spelling.hpp"
#include "common/base/words.hpp"
#include "common/config/hugging_face.hpp"

namespace parorch {
namespace {

ModelSpec gpt2(std::string name, int layers, int heads, int width, int vocab = 50257,
               int seq = 512) {
  return {.name = std::move(name),
          .layers = layers,
          .heads = heads,
          .kv_heads = heads,
          .head_dim = width / heads,
          .width = width,
          .mlp_width = 4 * width,
          .vocab = vocab,
          .positions = seq};
}

struct LlamaRelease {
  int vocab;
  int positions;
  double rope_theta;
  bool tied = false;
  std::optional<RopeScaling> rope_scaling;
};

ModelSpec llama(std::string name, int layers, int heads, int kv_heads, int width, int mlp_width,
                const LlamaRelease& release) {
  ModelSpec model = gpt2(std::move(name), layers, heads, width, release.vocab, release.positions);
  model.family = Family::llama;
  model.kv_heads = kv_heads;
  model.mlp_width = mlp_width;
  model.tied = release.tied;
  model.rope_theta = release.rope_theta;
  model.rope_scaling = release.rope_scaling;
  return model;
}

const std::vector<ModelSpec>& presets() {
  static const std::vector<ModelSpec> models = {
      gpt2("tiny", 8, 8, 64, 509, 32),
      gpt2("125M", 12, 12, 768),
      gpt2("1.3B", 24, 16, 2048),
      gpt2("2.7B", 32, 32, 2560),
      gpt2("6.7B", 32, 32, 4096),
      gpt2("10B", 32, 40, 5120),
      llama("llama2-7b", 32, 32, 32, 4096, 11008, {32000, 4096, 1e4}),
      llama("llama2-13b", 40, 40, 40, 5120, 13824, {32000, 4096, 1e4}),
      llama("llama3-8b", 32, 32, 8, 4096, 14336, {128256, 8192, 5e5}),
      llama("llama3.2-1b", 16, 32, 8, 2048, 8192,
            {128256, 131072, 5e5, true, RopeScaling{32, 1, 4, 8192}}),
  };
  return models;
}

/// Calls `field(name, member)` for each plain member, which serves both directions.
template <class Model, class Field>
void each_field(Model& model, Field field) {
  field("name", model.name);
  field("layers", model.layers);
  field("heads", model.heads);
  field("kv_heads", model.kv_heads);
  field("head_dim", model.head_dim);
  field("width", model.width);
  field("mlp_width", model.mlp_width);
  field("vocab", model.vocab);
  field("positions", model.positions);
  field("pad_id", model.pad_id);
  field("tied", model.tied);
  field("norm_eps", model.norm_eps);
  field("init_std", model.init_std);
  field("rope_theta", model.rope_theta);
  field("weight_files", model.weight_files);
}

}  // namespace

std::vector<std::string> preset_names() {
  std::vector<std::string> names;
  for (const ModelSpec& model : presets()) names.push_back(model.name);
  return names;
}

std::optional<ModelSpec> find_preset(const std::string& name) {
  const std::string lower = lower_case(name);
  for (const ModelSpec& model : presets()) {
    if (model.name.size() == name.size() && lower_case(model.name) == lower) return model;
  }
  return std::nullopt;
}

ModelSpec load_model(const std::string& name_or_path) {
  if (const auto preset = find_preset(name_or_path)) return *preset;
  std::error_code ignored;
  if (std::filesystem::exists(name_or_path, ignored)) return load_hugging_face(name_or_path);
  if (name_or_path.find('/') != std::string::npos) {
    throw InputError(
        fmt::format("model \"{}\" is no preset and no path that exists; a model on the Hugging "
                    "Face Hub must be "
                    "downloaded first (hf download NAME --local-dir DIR)",
                    name_or_path));
  }
  throw InputError(fmt::format("unknown model \"{}\"; {}, or a Hugging Face folder", name_or_path,
                               suggestion(name_or_path, preset_names())));
}

std::int64_t parameter_count(const ModelSpec& model) {
  const std::int64_t width = model.width;
  const std::int64_t queries = std::int64_t{model.heads} * model.head_dim;
  const std::int64_t qkv = queries + std::int64_t{2} * model.kv_heads * model.head_dim;
  const std::int64_t attention = (qkv + queries) * width;
  const std::int64_t tables = width * model.vocab * (model.tied ? 1 : 2);
  if (model.family == Family::llama) {
    return tables + model.layers * (attention + 3 * width * model.mlp_width + 2 * width) + width;
  }
  const std::int64_t biases = qkv + model.mlp_width + 2 * width;
  const std::int64_t block = attention + 2 * width * model.mlp_width + biases + 4 * width;
  return tables + width * model.positions + model.layers * block + 2 * width;
}

void to_json(Json& json, const ModelSpec& model) {
  json = {{"family", model.family == Family::llama ? "llama" : "gpt2"}};
  each_field(model, [&](const char* name, const auto& member) { json[name] = member; });
  if (const auto& scaling = model.rope_scaling) {
    json["rope_scaling"] = {scaling->factor, scaling->low_freq_factor, scaling->high_freq_factor,
                            scaling->original_positions};
  }
}

void from_json(const Json& json, ModelSpec& model) {
  model = {.family = json.at("family") == "llama" ? Family::llama : Family::gpt2};
  each_field(model, [&](const char* name, auto& member) { json.at(name).get_to(member); });
  if (const auto scaling = json.find("rope_scaling"); scaling != json.end()) {
    model.rope_scaling =
        RopeScaling{scaling->at(0), scaling->at(1), scaling->at(2), scaling->at(3)};
  }
}

}  // namespace parorch
