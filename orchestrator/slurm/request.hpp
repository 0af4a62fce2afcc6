// What a config needs of the scheduler, and which configs can share an array.
#pragma once

#include <vector>

#include "orchestrator/run/task.hpp"

namespace parorch {

/// All but `nodes` are per node.
struct SlurmRequest {
  int nodes = 1;
  int gpus = 0;
  int cores = 1;
  std::int64_t memory_bytes = 0;
  double seconds = 0;  ///< At worst, for one config; 0 if it has no timeout.
};

SlurmRequest request_for(const RunTask& task, int retries);

struct SlurmArray {
  SlurmRequest request;  ///< Enough for any of the configs.
  std::vector<RunTask> configs;
  int tasks = 0;  ///< Task I takes every `tasks`-th config from the Ith on.
};

/// One array for each shape: equal nodes, GPUs and cores, and memory within a factor of two or so.
/// Tasks take more than `configs_per_task` only where `max_tasks` leaves no other way.
std::vector<SlurmArray> plan_arrays(const std::vector<RunTask>& configs, int retries,
                                    int configs_per_task, int max_tasks);

}  // namespace parorch
