// One run's settings with every default resolved. docs/configuration.md gives their meaning.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/base/json.hpp"
#include "common/base/numbers.hpp"

namespace parorch {

enum class Strategy : std::uint8_t { zero0, zero1, zero2, zero3, megatron };
enum class Recompute : std::uint8_t { none, full, selective };
enum class PipelineSchedule : std::uint8_t { one_f_one_b, zero_bubble };
enum class Routing : std::uint8_t { learned, balanced };
enum class Offload : std::uint8_t { none, optimizer, zenflow };
enum class BackendKind : std::uint8_t { cpu, cuda };
enum class Bind : std::uint8_t { none, automatic };
enum class Launcher : std::uint8_t { parorch, own };
enum class TokenType : std::uint8_t { uint16, uint32, int32, int64 };
enum class FaultKind : std::uint8_t { oom, segv, kill, hang, comm, nan };

struct Fault {
  FaultKind kind = FaultKind::oom;
  int rank = 0;
  int step = 0;
};

struct Stack;
inline constexpr const char* kOwnStack = "parorch";

struct Config {
  std::string model = "125M";
  int lora_rank = 0;                      ///< 0 to train every weight.
  double lora_alpha = 0;                  ///< 0 without LoRA.
  std::vector<std::string> lora_targets;  ///< Empty for every linear layer of a block.
  std::string adapter;                    ///< Empty for a new one.
  Strategy strategy = Strategy::zero0;
  int tp = 1;
  int pp = 1;
  int cp = 1;
  int ep = 1;                      ///< Its ranks are among the data- and context-parallel ones.
  std::optional<int> shard_ranks;  ///< Likewise; none for all of them.
  Routing routing = Routing::learned;
  double capacity_factor = 0;  ///< 0 to drop no token.
  double router_loss = 0;
  int ranks = 1;
  int nodes = 1;
  int batch = 4;
  int global_batch = 4;
  int micro_batch = 4;
  int seq = 512;
  Recompute recompute = Recompute::none;
  std::optional<int> recompute_layers;  ///< Of each stage, under `full`; none for all.
  bool sequence_parallel = false;
  int virtual_stages = 1;
  PipelineSchedule pipeline_schedule = PipelineSchedule::one_f_one_b;
  Offload offload = Offload::none;
  bool pin_memory = true;
  bool overlap_step = false;
  int update_interval = 4;
  int select_interval = 0;  ///< 0 to select once.
  int full_warm_up_rounds = 0;
  double topk_ratio = 0.1;
  bool graph = true;
  bool overlap = true;
  double bucket_mb = 25;
  bool share_gpus = true;
  BackendKind backend = BackendKind::cpu;
  DType dtype = DType::fp32;
  bool fp8 = false;  ///< `dtype` fp8: bf16, with the blocks' matmuls in 8 bits.
  DType grad_dtype = DType::fp32;
  int threads = 1;
  std::string bind_cores;  ///< A list of CPUs; empty for all that may be used.
  int reserve_cores = 0;
  Bind bind = Bind::none;
  int warmup = 5;
  int steps = 20;
  double duration_s = 0;  ///< 0 to run `steps`.
  int repeat = 1;
  int copies = 1;
  double lr = 1e-4;
  double weight_decay = 0.01;
  double clip = 0;
  std::uint64_t seed = 0;
  std::string tokens;  ///< Empty for random ids.
  /// Of raw `tokens`. None for uint16, unless the file looks like something else.
  std::optional<TokenType> token_type;
  double timeout_s = 600;               ///< 0 for none.
  double stall_timeout_s = 120;         ///< 0 for none.
  std::int64_t memory_limit_bytes = 0;  ///< 0 for the device's own size.
  std::optional<Fault> fault;
  std::map<std::string, std::string> env;
  std::vector<std::string> command;
  std::map<std::string, std::string> params;  ///< Further placeholders for `command`.
  Launcher launcher = Launcher::parorch;
  bool measure = false;
  std::string step_pattern;       ///< Empty for none.
  std::string stack = kOwnStack;  ///< A built-in stack profile's name, or a file.
  /// Read with `stack_of`. Resolving loads it, unless the stack is parorch's own.
  std::shared_ptr<const Stack> stack_profile;
  /// No key sets this: `finetune` does, for a step that leaves some targets out of the loss.
  bool masked_loss = false;
  /// Likewise, for a step whose samples are packed with records that do not attend to each other.
  bool isolate_records = false;

  [[nodiscard]] int dp() const { return ranks / (tp * pp) / cp; }
  /// The ranks that hold the same weights, experts apart: the data- and context-parallel ones.
  [[nodiscard]] int dp_cp() const { return ranks / (tp * pp); }
  [[nodiscard]] bool shards() const {
    return strategy != Strategy::zero0 && strategy != Strategy::megatron;
  }
  [[nodiscard]] int zero_stage() const { return shards() ? static_cast<int>(strategy) : 0; }
  /// How many of `dp_cp` one ZeRO group has. Under hybrid sharding there are several such groups.
  [[nodiscard]] int shard_group_size() const {
    return shards() ? shard_ranks.value_or(dp_cp()) : dp_cp();
  }
  /// The tokens of a microbatch on one context-parallel rank.
  [[nodiscard]] std::int64_t rank_tokens() const { return std::int64_t{micro_batch} * (seq / cp); }
  /// The samples that one data-parallel replica takes each step.
  [[nodiscard]] int replica_batch() const { return global_batch / dp(); }
  [[nodiscard]] int microbatches() const { return replica_batch() / micro_batch; }
};

/// "zero3", "megatron_tp2_pp2", "zero1_tp2_pp1".
std::string strategy_label(const Config& config);

/// Of a command's layout, the part whose keys it `uses`: "zero3", "tp2_pp2", or nothing.
std::string chosen_layout(const Config& config, const std::function<bool(const char*)>& uses);

/// What a person would call the command: its script if it has one, else its program.
std::string command_name(const std::vector<std::string>& command);

/// The record's `config` object, and back.
void to_json(Json& json, const Config& config);
void from_json(const Json& json, Config& config);

}  // namespace parorch
