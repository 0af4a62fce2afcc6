// The config keys. Each is declared once, in keys.cpp; its flag, help, JSON, validation, default
// and part in the record's id follow from that declaration.
#pragma once

#include <array>
#include <functional>
#include <string>
#include <vector>

#include "common/config/config.hpp"
#include "common/model/spec.hpp"

namespace parorch {

/// What defaults depend on, of the place where a config is to run.
struct Site {
  int gpus = 0;   ///< Visible, on each node.
  int cores = 1;  ///< Usable, on each node.
  bool in_allocation = false;
};

/// What a default may follow from. It may read only keys that are declared before its own.
struct Basis {
  const Json& given;
  const ModelSpec& model;
  const Site& site;
};

enum class InId : std::uint8_t {
  never,        ///< It does not change the work.
  off_default,  ///< So that a new key changes no id.
  if_given,     ///< Its default follows the machine, and ids must not.
  always,
};

/// How a value goes between JSON, or a flag's text, and its member of Config.
struct Codec {
  std::string placeholder;  ///< For help: "N", "none|full"; empty for a boolean.
  std::function<void(const Json&, Config&)> read;
  std::function<Json(const Config&)> write;
  bool merges = false;  ///< An object whose members add up from flags and a sweep's parts.
  double least = 0;     ///< Of a number, for the schema.
  double most = 0;      ///< Likewise; 0 for no bound.
};

/// The placeholder of a count whose default, null in a record, is written "all".
inline constexpr const char* kCountOrAll = "N|all";

struct Key {
  std::string name;
  Codec codec;
  std::string help;
  /// Sets a default that is not Config's own; `default_help` then puts it in words.
  void (*set_default)(Config&, const Basis&) = nullptr;
  std::string default_help;
  InId in_id = InId::off_default;
  std::string alias;  ///< parallelism-benchmark's name.
};

/// They do nothing unless `offload` is zenflow.
inline constexpr std::array kZenFlowKeys = {"topk_ratio", "update_interval", "select_interval",
                                            "full_warm_up_rounds", "overlap_step"};

/// They do nothing without a `command`.
inline constexpr std::array kCommandKeys = {"launcher", "measure", "step_pattern"};

/// They do nothing unless `lora_rank` is above 0.
inline constexpr std::array kLoraOptionKeys = {"lora_alpha", "lora_targets"};

/// They do nothing unless the model has experts.
inline constexpr std::array kRoutingKeys = {"routing", "capacity_factor", "router_loss"};

/// Sweeps from before these keys may have their names in `params`, where they stay valid.
inline constexpr std::array kKeysNewerThanParams = {
    "launcher",     "measure",   "step_pattern", "lora_rank",        "lora_alpha",
    "lora_targets", "adapter",   "ep",           "routing",          "capacity_factor",
    "router_loss",  "cp",        "shard_ranks",  "recompute_layers", "pipeline_schedule",
    "stack",        "token_type"};

/// The fewest ranks that its degrees allow, or a number beyond any valid `ranks`.
std::int64_t fewest_ranks(const Config& config);

/// Under fp8 the CPU worker rounds the matmuls' operands, and has the rest in fp32.
void fit_fp8_to_backend(Config& config);

/// In the order of resolution.
const std::vector<Key>& config_keys();

/// By name or alias, in any letter case and with "-" for "_" or not; null if there is none.
const Key* find_key(std::string name);

/// Checks an object of keys and gives each its own name and the value as a record has it.
/// "env.NAME" sets one member. Null, or "auto" where a default is derived, stays as null: the
/// default. Throws InputError.
Json normalize_keys(const Json& keys);

/// Lays normalized `keys` over `base`.
void overlay_keys(Json& base, const Json& keys);

}  // namespace parorch
