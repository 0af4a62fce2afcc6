// What the writers of the export formats share. A format is a file, and a row in export.cpp.
#pragma once

#include <initializer_list>
#include <string_view>

#include "orchestrator/plan/export.hpp"

namespace parorch {

inline constexpr const char* kJobScript = "job.sbatch";

/// What sets a model apart from a plain Llama.
enum class ModelFeature : std::uint8_t {
  layer_norm,
  zero_centered_norm,
  post_norm,
  parallel_residual,
  multipliers,
  soft_cap,
  learned_positions,
  partial_rotary,
  unrotated_layers,
  mixed_rotary,
  longrope,
  qkv_bias,
  other_bias,
  own_head_size,
  window,
  head_qk_norm,
  wide_qk_norm,
  sinks,
  latent,
  gelu_mlp,
  clamped_swiglu,
  other_mlp,
  experts
};

struct ExportJob {
  std::string_view format;
  const Config& config;
  const ModelSpec& model;
  const Hardware& hardware;
  const std::filesystem::path& folder;

  /// Throws InputError: "the FORMAT export cannot express WHAT; REMEDY".
  void require(bool expressible, const std::string& what, const std::string& remedy) const;
  /// Refuses each of these keys that is in use.
  void refuse_keys(std::initializer_list<const char*> names) const;
  /// Refuses a model with any other feature.
  void require_features(std::initializer_list<ModelFeature> known) const;

  [[nodiscard]] int steps() const { return config.warmup + config.steps; }
  [[nodiscard]] int ranks_per_node() const { return config.ranks / config.nodes; }
  /// How many ZeRO groups replicate each other.
  [[nodiscard]] int shard_groups() const { return config.dp_cp() / config.shard_group_size(); }
  /// Of each of the pp × virtual_stages chunks, in the model's order.
  [[nodiscard]] std::vector<int> chunk_layers() const;
};

Export export_parorch(const ExportJob& job);
Export export_deepspeed(const ExportJob& job);
Export export_accelerate(const ExportJob& job);
Export export_torchtitan(const ExportJob& job);
Export export_nanotron(const ExportJob& job);
Export export_megatron(const ExportJob& job);
Export export_megatron_unfused(const ExportJob& job);

/// Megatron-LM's arguments for the model alone, each with its value.
std::vector<std::string> megatron_model_arguments(const ExportJob& job);

/// Adds train.py and what it reads, for a stack that takes a transformers model. Returns the
/// script and its arguments as words for the job's shell. Where train.py cannot do the layout,
/// `own_script` says what the user's must, and the words then ask for that script.
std::vector<std::string> add_train_script(const ExportJob& job, Export& exported,
                                          const std::string& own_script);

/// torchrun with the job's nodes and rendezvous, followed by `program`.
std::vector<std::string> torchrun_command(const ExportJob& job, std::vector<std::string> program);

/// With the notes as comments, since the script may be all that its reader gets.
ExportedFile job_script(const ExportJob& job, const Export& exported);

std::string json_file_text(const Json& json);
std::string yaml_file_text(const Json& json);

}  // namespace parorch
