#include "orchestrator/plan/export.hpp"

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "common/plan/layouts.hpp"

namespace parorch {

Json sweep_of(const std::string& name, const Json& keys, std::span<const PlannedLayout> layouts) {
  Json axis = Json::array();
  Json defaults = keys;
  for (const PlannedLayout& layout : layouts) {
    axis.push_back(layout_keys(layout.config));
    for (const auto& item : axis.back().items()) defaults.erase(item.key());
  }
  return {{"name", name},
          {"description", "The best layouts that parorch plan found, best first"},
          {"defaults", defaults},
          {"matrix", {{"layout", axis}}}};
}

Json deepspeed_config(const Config& config) {
  const bool bf16 = config.dtype == DType::bf16;
  const int stage = config.strategy == Strategy::megatron ? 0 : static_cast<int>(config.strategy);
  const Json adamw = {{"lr", config.lr},
                      {"betas", {op::AdamW::kBeta1, op::AdamW::kBeta2}},
                      {"eps", op::AdamW::kEps},
                      {"weight_decay", config.weight_decay}};
  Json zero = {{"stage", stage}, {"overlap_comm", config.overlap}};
  if (config.offload != Offload::none) {
    zero["stage"] = std::max(stage, 1);  // DeepSpeed offloads only under ZeRO.
    zero["offload_optimizer"] = {{"device", "cpu"}, {"pin_memory", config.pin_memory}};
  }
  if (config.offload == Offload::zenflow) {
    zero["zenflow"] = {{"topk_ratio", config.topk_ratio},
                       {"select_strategy", "step"},
                       {"select_interval", config.select_interval},
                       {"update_interval", config.update_interval},
                       {"full_warm_up_rounds", config.full_warm_up_rounds},
                       {"overlap_step", config.overlap_step}};
  }
  return {
      {"train_batch_size", config.global_batch},
      {"train_micro_batch_size_per_gpu", config.micro_batch},
      {"gradient_accumulation_steps", config.microbatches()},
      {"gradient_clipping", config.clip},
      {"bf16", {{"enabled", bf16}}},
      {"data_types", {{"grad_accum_dtype", config.grad_dtype == DType::bf16 ? "bf16" : "fp32"}}},
      {"optimizer", {{"type", "AdamW"}, {"params", adamw}}},
      {"zero_optimization", zero}};
}

bool is_earlier_export(const std::filesystem::path& file, const Json& exported) {
  const Json earlier = Json::parse(std::ifstream(file), nullptr, false);
  if (!earlier.is_object() ||
      earlier.value("description", Json()) != exported.value("description", Json()))
    return false;
  using Member = Json::object_t::value_type;
  return std::ranges::equal(earlier.get_ref<const Json::object_t&>(),
                            exported.get_ref<const Json::object_t&>(), {}, &Member::first,
                            &Member::first);
}

}  // namespace parorch
