#include "orchestrator/cli/key_topics.hpp"

namespace parorch {

const std::vector<TopicKeys>& key_topics() {
  static const std::vector<TopicKeys> topics = {
      {KeyTopic::job,
       "Model and job",
       {"model", "ranks", "nodes", "seq", "global_batch", "batch", "stack", "dtype", "backend",
        "memory_limit"}},
      {KeyTopic::script,
       "Your own script",
       {"command", "params", "measure", "step_pattern", "launcher"}},
      {KeyTopic::layout,
       "Parallel layout",
       {"strategy", "micro_batch", "recompute", "recompute_layers", "tp", "sequence_parallel", "pp",
        "virtual_stages", "pipeline_schedule", "cp", "ep", "shard_ranks", "grad_dtype", "offload"}},
      {KeyTopic::timing, "Timing", {"warmup", "steps", "duration", "repeat", "copies"}},
      {KeyTopic::lora, "LoRA", {"lora_rank", "lora_alpha", "lora_targets", "adapter"}},
      {KeyTopic::experts, "Mixtures of experts", {"routing", "capacity_factor", "router_loss"}},
      {KeyTopic::optimizer,
       "Optimizer and data",
       {"lr", "weight_decay", "clip", "seed", "tokens", "token_type"}},
      {KeyTopic::offload,
       "With --offload",
       {"pin_memory", "topk_ratio", "update_interval", "select_interval", "full_warm_up_rounds",
        "overlap_step"}},
      {KeyTopic::engine, "The built-in engine", {"graph", "overlap", "bucket_mb", "fault"}},
      {KeyTopic::processes,
       "Processes",
       {"env", "timeout", "stall_timeout", "share_gpus", "threads", "bind", "bind_cores",
        "reserve_cores"}},
  };
  return topics;
}

}  // namespace parorch
