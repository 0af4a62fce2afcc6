#include "common/model/read_config.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/error.hpp"
#include "common/base/spelling.hpp"
#include "common/base/words.hpp"
#include "common/model/family.hpp"

namespace parorch {
namespace {

/// What the kernels cannot do, though a family may describe it.
void check_computable(const LayerSpec& layer) {
  constexpr int kMostHeadDim = 256;
  if (layer.attention.head_dim > kMostHeadDim) {
    throw InputError(fmt::format("head_dim {} is not supported; the most is {}",
                                 layer.attention.head_dim, kMostHeadDim));
  }
}

ModelSpec read_as(const Family& family, const ConfigJson& config) {
  ModelSpec model = family.read(config);
  model.family = &family;
  model.init_std = config.number("initializer_range", model.init_std);
  std::ranges::for_each(model.layer_pattern, check_computable);
  return model;
}

}  // namespace

ModelSpec read_config(const Json& json) {
  const ConfigJson config(json);
  if (!config.has("model_type"))
    throw InputError("it has no model_type, so it is no Hugging Face config");
  std::vector<Json> types;
  for (const Family& family : all_families()) types.emplace_back(family.model_type);
  config.require("model_type", types);
  config.require("quantization_config", {});
  config.require("auto_map", {});
  config.require("pruned_heads", {Json::object()});
  config.require("is_causal", {true});
  return read_as(*find_family(json["model_type"].get<std::string>()), config);
}

const std::vector<ModelSpec>& presets() {
  static const std::vector<ModelSpec> models = [] {
    std::vector<ModelSpec> all;
    for (const Family& family : all_families()) {
      for (const Preset& preset : family.presets)
        all.emplace_back(read_as(family, ConfigJson(Json::parse(preset.config)))).name =
            preset.name;
    }
    return all;
  }();
  return models;
}

std::vector<std::string> preset_names() {
  std::vector<std::string> names;
  for (const ModelSpec& model : presets()) names.push_back(model.name);
  return names;
}

const ModelSpec* find_preset(const std::string& name) {
  const std::string lower = lower_case(name);
  for (const ModelSpec& model : presets()) {
    if (model.name.size() == name.size() && lower_case(model.name) == lower) return &model;
  }
  return nullptr;
}

std::string family_titles() {
  std::vector<std::string> titles;
  for (const Family& family : all_families()) titles.push_back(family.title);
  return joined(titles, " or ");
}

}  // namespace parorch
