#include "orchestrator/slurm/request.hpp"

#include <algorithm>
#include <bit>
#include <map>

#include "common/model/inventory.hpp"
#include "common/program/memory_plan.hpp"
#include "common/train/step.hpp"
#include "orchestrator/run/resources.hpp"

namespace parorch {
namespace {

constexpr std::int64_t kGb = 1'000'000'000;

std::int64_t host_bytes_per_rank(const RunTask& task) {
  const Config& config = task.run.config;
  const bool on_gpu = config.backend == BackendKind::cuda;
  if (!task.command.empty()) {
    // PyTorch stacks often build the whole model in fp32 on the host; on the CPU they also train
    // it.
    const std::int64_t parameters =
        task.run.given.contains("model") ? parameter_count(task.run.model) : 0;
    return 4 * kGb + parameters * (on_gpu ? 4 : 20);
  }
  const std::int64_t library_bytes = on_gpu ? 4 * kGb : kGb / 2;  // CUDA, cuDNN and NCCL, or Gloo.
  if (on_gpu && config.offload == Offload::none) return library_bytes;
  std::int64_t bytes = 0;
  for (int rank = 0; rank < config.ranks; rank += config.tp) {
    const MemoryPlan plan = plan_memory(build_step(config, task.run.model, rank));
    bytes = std::max(bytes, plan.host_bytes + (on_gpu ? 0 : plan.arena_bytes));
  }
  return bytes + bytes / 10 + library_bytes;
}

}  // namespace

SlurmRequest request_for(const RunTask& task, int retries) {
  const Config config = task.seated();
  const bool on_gpu = config.backend == BackendKind::cuda;
  const int processes = ranks_per_node(config) * config.copies;
  // A GPU rank has NCCL's proxy thread busy beside its own.
  // An offloaded optimizer needs about this many to draw a GPU's share of the memory's bandwidth.
  constexpr int kOffloadCores = 8;
  const int usual_threads = on_gpu && config.offload != Offload::none ? kOffloadCores : 1;
  const int cores_each =
      std::max(on_gpu ? 2 : 1, task.run.given.contains("threads") ? config.threads : usual_threads);
  const int reserved = 2 * config.reserve_cores;  // Slurm may count hardware threads.
  const double groups = 1.0 * config.repeat * (config.copies > 1 ? 2 : 1) * (retries + 1) *
                        (task.projected ? config.pp : 1);
  return {config.nodes, on_gpu ? ranks_per_node(config) : 0, processes * cores_each + reserved,
          processes * host_bytes_per_rank(task), groups * config.timeout_s};
}

std::vector<SlurmArray> plan_arrays(const std::vector<RunTask>& configs, int retries,
                                    int configs_per_task, int max_tasks) {
  constexpr std::int64_t kSmallBytes =
      17 * kGb;  // Any node has this much, so less is not told apart.
  std::vector<SlurmArray> arrays;
  std::map<std::tuple<int, int, int, int, bool>, std::size_t> places;
  for (const RunTask& task : configs) {
    const SlurmRequest need = request_for(task, retries);
    const auto size_class = static_cast<int>(
        std::bit_width(static_cast<std::uint64_t>(need.memory_bytes / kSmallBytes)));
    const std::tuple shape(need.nodes, need.gpus, need.cores, size_class, need.seconds > 0);
    const std::size_t place = places.emplace(shape, arrays.size()).first->second;
    if (place == arrays.size()) arrays.push_back({need});
    SlurmArray& array = arrays[place];
    array.request.memory_bytes = std::max(array.request.memory_bytes, need.memory_bytes);
    array.request.seconds = std::max(array.request.seconds, need.seconds);
    array.configs.push_back(task);
  }
  for (SlurmArray& array : arrays) {
    array.tasks = std::min(max_tasks,
                           static_cast<int>(ceil_div(std::ssize(array.configs), configs_per_task)));
  }
  return arrays;
}

}  // namespace parorch
