#include "common/model/moe.hpp"

#include <fmt/format.h>

#include "common/base/error.hpp"

namespace parorch::families {

ModuleNames moe_names() {
  ModuleNames names = kDecoderNames;
  names.router = "mlp.gate";
  names.experts_in = "mlp.experts.gate_up_proj";
  names.experts_out = "mlp.experts.down_proj";
  names.expert_gate = "gate_proj";
  names.expert_up = "up_proj";
  names.expert_down = "down_proj";
  return names;
}

ExpertsSpec read_experts(const ConfigJson& config, const char* count_key, const char* width_key) {
  constexpr int kMostExperts = 1024;
  const ExpertsSpec experts{.count = config.count(count_key),
                            .top_k = config.count("num_experts_per_tok"),
                            .width = config.count(width_key),
                            .activation = config.activation("hidden_act")};
  if (experts.count > kMostExperts) {
    throw InputError(fmt::format("{} {} is not supported; the most is {}", count_key, experts.count,
                                 kMostExperts));
  }
  if (experts.top_k > experts.count) {
    throw InputError(fmt::format("num_experts_per_tok {} is more than {} {}", experts.top_k,
                                 count_key, experts.count));
  }
  return experts;
}

void set_experts(ModelSpec& model, const ExpertsSpec& experts, int shared_width,
                 const std::function<bool(int)>& sparse) {
  change_layers(model, [&](int index, LayerSpec& layer) {
    if (sparse && !sparse(index)) return;
    layer.experts = experts;
    layer.feed_forward.width = shared_width;
  });
}

void read_qwen_experts(const ConfigJson& config, ModelSpec& model, int shared_width) {
  if (config.count("num_experts", 0, 0) == 0) return;
  ExpertsSpec experts = read_experts(config, "num_experts", "moe_intermediate_size");
  experts.normalize = config.flag("norm_topk_prob", false);
  experts.shared_gate = shared_width > 0;
  const int step = config.count("decoder_sparse_step", 1);
  const Json dense =
      config.has("mlp_only_layers") ? config.json()["mlp_only_layers"] : Json::array();
  if (!dense.is_array() || !std::all_of(dense.begin(), dense.end(),
                                        [](const Json& at) { return at.is_number_integer(); }))
    throw InputError("mlp_only_layers must be a list of layer numbers, not " + dense.dump());
  set_experts(model, experts, shared_width, [&](int layer) {
    return (layer + 1) % step == 0 && std::count(dense.begin(), dense.end(), layer) == 0;
  });
}

}  // namespace parorch::families
