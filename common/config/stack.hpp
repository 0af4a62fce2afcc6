// A stack profile: what a training stack can run, what it keeps in memory, and how fast it is
// beside parorch's own engine. The defaults are that engine's. docs/stacks.md describes the JSON.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/config/config.hpp"

namespace parorch {

struct Stack {
  /// What `recompute: selective` runs again.
  enum class Selective : std::uint8_t { unsupported, elementwise, attention, every_other_matmul };

  std::string name;
  std::string export_format;  ///< The built-in stack whose launch files it takes.

  // What it runs.
  std::vector<Strategy> strategies;
  bool tp = false, pp = false, cp = false, ep = false;
  bool sequence_parallel = false, virtual_stages = false, zero_bubble = false;
  bool shard_ranks = false, recompute_layers = false, offload = false, fp8 = false;
  Selective selective = Selective::unsupported;

  // How it runs that.
  std::optional<DType> grad_dtype;  ///< None for the key's own default.
  bool shards_by_default = false;   ///< A script that takes no strategy uses the last ZeRO stage.
  bool tp_is_sequence_parallel = false;
  bool interleaves_whole_rounds = false;  ///< With virtual stages, pp must divide the microbatches.
  bool fills_pipeline = false;            ///< It takes no fewer microbatches than stages.
  bool ep_takes_tp = false;  ///< With `ep`, tp does not split the experts, and its ranks may join.
  bool even_stages = false;  ///< Stages have equally many layers, whatever the head costs.
  bool stores_scores = false;     ///< Attention without FlashAttention.
  bool fp32_parameters = false;   ///< As in FSDP: each use gathers or casts a copy in `dtype`.
  bool frees_gradients = false;   ///< They exist only from the backward pass to the update.
  bool zero_all_reduces = false;  ///< ZeRO-1 and 2 all-reduce where a reduce-scatter would do.

  // Memory. Bytes are for each parameter or logit, and copies for each layer and microbatch.
  double optimizer_bytes = 10;
  double update_bytes = 0;  ///< Only during the optimizer's step.
  double bucket_gb = 0;
  double residual_copies = 0;    ///< Beyond the four that every stack keeps.
  double rms_norm_copies = 0;    ///< And further ones of each RMSNorm's input.
  double routed_copies = 2;      ///< Of the tokens that go to experts.
  double gate_copies = 0;        ///< Of a gated MLP's activation.
  double gathered_copies = 0;    ///< Of the residual stream, as sequence parallelism gathers it.
  double logit_bytes = 0;        ///< 0 where the loss takes a few tokens at a time.
  double allocator_slack = 0;    ///< What is reserved beyond the tensors, as a part of them.
  double reclaimable_slack = 0;  ///< The part of that which is given back when memory runs out.

  // Kernels, relative to the hardware profile's.
  double matmul_efficiency = 1;
  double attention_efficiency = 1;
  double elementwise_traffic = 1;
  double rms_norm_traffic = 1;  ///< Also of rotary embeddings; on top of the last.
  double loss_traffic = 1;
  double update_traffic = 1;
  double fp8_efficiency = 0.5;  ///< The part of the data sheet's gain that a matmul gets.

  // The host's time, beside the device's.
  double layer_host_ms = 0;       ///< To launch a layer's forward and backward pass.
  double collective_host_ms = 0;  ///< For each collective within a microbatch.
  double step_host_ms = 0;        ///< While the device waits.

  // The part of each kind of communication that may run beside computation.
  double data_overlap = 1, tensor_overlap = 0.35, context_overlap = 1, expert_overlap = 0;
  double pipeline_overlap = 1;

  // Four in five real steps take between these multiples of the prediction.
  double low_time = 1, high_time = 1;
  double memory_margin = 0;  ///< With less headroom, as a part of the device, a fit is in doubt.

  std::map<std::string, std::string> sources;  ///< Where the figures are from.

  /// Whether its steps are the programs that parorch builds, which can then be simulated.
  [[nodiscard]] bool is_own() const { return name == kOwnStack; }
};

std::vector<std::string> built_in_stack_names();

/// A built-in profile's name in its own spelling, or else nothing.
std::optional<std::string> built_in_stack_name(const std::string& name);

/// A built-in profile, or a file. Throws InputError.
Stack load_stack(const std::string& name_or_path);

const Stack& stack_of(const Config& config);

/// Why its stack cannot run that layout; nothing if it can.
std::optional<std::string> stack_problem(const Config& config);

}  // namespace parorch
