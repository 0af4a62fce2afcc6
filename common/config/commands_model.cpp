#include "common/config/commands_model.hpp"

#include <limits>

#include "common/hub/cache.hpp"
#include "common/model/family.hpp"
#include "common/model/load.hpp"

namespace parorch {

ModelSpec known_by_name(const std::string& name) {
  return {.name = name, .positions = std::numeric_limits<int>::max()};
}

bool goes_by_name(const Config& config, const ModelSpec& model) {
  if (config.command.empty() || is_reserved_preset(config.model)) return false;
  if (model.family == nullptr || model.family->reserved_presets == 0 || model.multimodal ||
      model.quantized)
    return true;
  if (preset_named(config.model) != nullptr || is_hub_id(config.model)) return true;
  // Of its family it had only what the first preset has, and Llama 3's rotary scaling.
  const LayerSpec& layer = model.layer(0);
  const LayerSpec& original =
      find_preset(std::string(model.family->presets.front().name))->layer(0);
  const auto& rotary = layer.attention.rotary;
  return layer.attention.qkv_bias != original.attention.qkv_bias ||
         layer.feed_forward.up_bias != original.feed_forward.up_bias ||
         layer.feed_forward.activation != original.feed_forward.activation ||
         (rotary && rotary->scaling && rotary->scaling->type != RopeType::llama3);
}

}  // namespace parorch
