// A family maps a Hugging Face config.json and its tensors' names to a ModelSpec. Each is one file
// in families/, NAME.cpp, which defines `Family families::NAME()`; the build finds it there.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "common/model/config_json.hpp"
#include "common/model/spec.hpp"

namespace parorch {

/// The modules of transformers' state dict, without ".weight" and ".bias". Projections that have
/// the same name are one tensor there, their outputs end to end.
struct ModuleNames {
  std::string_view prefix;  ///< Of all but `head`; a checkpoint may lack it.
  std::string_view embedding;
  std::string_view positions;
  std::string_view layers;  ///< Layer 3's modules are "LAYERS.3.NAME".
  std::string_view attention_norm, query, key, value, attention_out;
  std::string_view mlp_norm, gate, up, down;
  std::string_view final_norm;
  std::string_view head = "lm_head";
  bool transposed = false;  ///< The layers' matrices are stored as [inputs, outputs].
  /// One stored tensor has the first head's query, key and value, then the second's, and so on.
  bool interleaved_qkv = false;
  std::string_view query_norm, key_norm;
  std::string_view attention_post_norm, mlp_post_norm;
  /// Of latent attention, whose two norms are `query_norm` and `key_norm`.
  std::string_view query_down, query_up, kv_down, kv_up;
  std::string_view router, shared_gate, shared_expert_gate, shared_expert_up, shared_expert_down;
  /// These are whole names of tensors. parorch holds all experts' matrices as [experts × 2 × width,
  /// hidden], each expert's gate before its up projection, and as [experts × hidden, width],
  /// whatever a checkpoint does.
  std::string_view sinks, selection_bias, experts_in, experts_in_bias, experts_out,
      experts_out_bias;
  /// Where a checkpoint may have each expert apart: its projections, as "EXPERTS.7.NAME".
  std::string_view expert_gate, expert_up, expert_down;
  std::string_view stored_mlp;  ///< What checkpoints call the module "mlp", if not that.
  /// Checkpoints have [experts, inputs, outputs], and gate and up outputs take turns.
  bool interleaved_experts = false;
};

struct Preset {
  std::string_view name;
  std::string_view config;  ///< What its config.json would hold, without `model_type`.
};

struct Family {
  std::string model_type;                  ///< As in config.json.
  std::string title;                       ///< For a person.
  std::vector<std::string> architectures;  ///< transformers' classes that compute what we do.
  /// transformers' values for what config.json leaves out. Every size is here, as null if it
  /// follows from the others.
  Json defaults;
  /// Gets config.json with the defaults filled in. Throws InputError, by name, for whatever would
  /// change the computation and is not computed here.
  ModelSpec (*read)(const ConfigJson&) = nullptr;
  ModuleNames names;
  std::vector<Preset> presets;
  std::map<std::string, std::string> aliases;  ///< Other keys that transformers reads, to its own.
  /// The `model_type`s whose `text_config` is of this family unless it says otherwise.
  std::vector<std::string> multimodal_types;
  /// Its published configs have an `auto_map` from before transformers knew it.
  bool has_obsolete_code = false;
  /// So many of its first presets are reserved names: no folder hides them, and a command's model
  /// of that name is the preset. Stored ids depend on it, so never raise it.
  int reserved_presets = 0;
};

const std::vector<Family>& all_families();

/// Null if there is none.
const Family* find_family(std::string_view model_type);

}  // namespace parorch
