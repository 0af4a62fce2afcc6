// The parts from which families read a mixture of experts.
#pragma once

#include "common/model/decoder.hpp"

namespace parorch::families {

/// A decoder's, with the router and the experts under transformers' commonest names.
ModuleNames moe_names();

/// `num_experts_per_tok` of so many experts, under a softmax router that does not normalise.
ExpertsSpec read_experts(const ConfigJson& config, const char* count_key, const char* width_key);

/// Replaces the MLP of the layers that are `sparse`, or of all. A shared expert of `shared_width`
/// stays beside the routed ones.
void set_experts(ModelSpec& model, const ExpertsSpec& experts, int shared_width = 0,
                 const std::function<bool(int)>& sparse = {});

/// Experts in every `decoder_sparse_step`th layer, unless it is among `mlp_only_layers`. Any shared
/// expert has a gate.
void read_qwen_experts(const ConfigJson& config, ModelSpec& model, int shared_width);

}  // namespace parorch::families
