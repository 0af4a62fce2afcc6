#include "orchestrator/run/hook.hpp"

#include <fmt/format.h>

#include "common/analysis/standin_settings.hpp"
#include "common/base/error.hpp"
#include "common/plan/predict.hpp"
#include "orchestrator/host/environment.hpp"
#include "orchestrator/record/fields.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

fs::path preloaded_path(const char* name) { return installed_path("lib/parorch/preload") / name; }

fs::path standin_path() {
  fs::path path = preloaded_path("libparorch-standin.so");
  if (!fs::exists(path)) {
    throw InputError(
        fmt::format("--project needs {}, which stands in for NCCL; it is built only where nvcc and "
                    "NCCL are found",
                    path.string()));
  }
  return path;
}

void prepend(GroupSpec& spec, const char* name, const std::string& entry) {
  if (entry.find(':') != std::string::npos) {
    throw InputError(
        fmt::format("{} cannot hold {}; move parorch to a path without a colon", name, entry));
  }
  const auto given = spec.env.find(name);
  const std::string rest = given != spec.env.end() ? given->second : variable(name).value_or("");
  spec.env[name] = rest.empty() ? entry : entry + ":" + rest;
}

void preload(GroupSpec& spec, const fs::path& library) {
  // The loader splits LD_PRELOAD at spaces too.
  const bool has_space = library.string().find(' ') != std::string::npos;
  if (has_space) prepend(spec, "LD_LIBRARY_PATH", library.parent_path());
  prepend(spec, "LD_PRELOAD", has_space ? library.filename() : library);
}

void add_standin(GroupSpec& spec, const RunTask& task, const Grant& grant, int rank) {
  const Config& config = task.run.config;
  const int on_node = node_size(config, *task.hardware);
  const StandInSettings settings{rank, config.ranks, on_node, task.hardware->links(on_node)};
  preload(spec, standin_path());
  spec.env[kStandInVariable] = settings.text();
  if (task.command.empty()) return;
  spec.projected = {rank, settings.ranks, settings.node_size};
  spec.env.emplace("CUDA_VISIBLE_DEVICES", grant.gpus.empty() ? "0" : grant.gpus.front().handle);
  // These threads of PyTorch's look for word from other ranks.
  for (const char* name : {"TORCH_NCCL_ENABLE_MONITORING", "TORCH_NCCL_DUMP_ON_TIMEOUT"})
    spec.env[name] = "0";
}

/// Copies of a job that compete for its devices would give wrong times.
void check_launched_once(const RunTask& task) {
  const Config& config = task.run.config;
  const std::string program = fs::path(task.command.front()).filename();
  if (config.launcher == Launcher::own || task.projected || config.ranks == 1) return;
  if (program == "torchrun" || program == "accelerate" || program == "deepspeed") {
    throw InputError(
        fmt::format("{} starts ranks itself, and would be started {} times; pass --launcher own",
                    program, config.ranks));
  }
}

/// The backward passes that a step should have, if the command is told only their size.
std::optional<int> microbatches_to_check(const Resolved& run) {
  const bool micro = run.passes("micro_batch");
  if (run.config.pp > 1 || run.passes("microbatches") || run.passes("global_batch") ||
      micro == run.passes("batch"))
    return std::nullopt;
  // Until its launcher has started them, it is not known how many ranks share the batch.
  if (run.config.launcher == Launcher::own && !run.uses("ranks") && run.uses("global_batch"))
    return std::nullopt;
  return micro ? run.config.microbatches() : 1;
}

/// As worker/python/parorch_hook/settings.py reads them.
Json hook_settings(const GroupSpec& spec, const RunTask& task, const Grant& grant) {
  const Config& config = task.run.config;
  const Hardware unknown;
  const Hardware& hardware = task.hardware ? *task.hardware : unknown;
  // The first step only starts the clock.
  const int last_step = std::max(config.warmup, 1) + config.steps - 1;
  const std::optional<int> microbatches = microbatches_to_check(task.run);
  Json settings = {
      {"own_launcher", spec.ranks_launched()},
      {"shared_gpus", config.share_gpus ? grant.gpus.size() : 0},
      {"measure", config.measure},
      // The rank that prints may be one that a projection does not run.
      {"report_steps", config.step_pattern.empty() || task.projected},
      {"warmup", config.warmup},
      {"last_step", config.duration_s > 0 ? Json() : Json(last_step)},
      {"microbatches", microbatches ? Json(*microbatches) : Json()},
      {"must_accumulate", task.is_tuned || task.run.knows_batch()},
      {"memory_limit_bytes", config.memory_limit_bytes},
      {"library_bytes",
       hardware.library_bytes + (task.projected ? peer_buffer_bytes(config, hardware) : 0)},
      {"communicator_bytes", hardware.communicator_bytes}};
  if (const auto& seat = spec.projected) {
    settings["projection"] = {{"rank", seat->rank},
                              {"ranks", seat->ranks},
                              {"ranks_given", spec.ranks_given},
                              {"node_size", seat->node_size},
                              {"pp", config.pp},
                              {"gpu", spec.env.at("CUDA_VISIBLE_DEVICES")},
                              {"standin", standin_path()},
                              {"folder", fs::absolute(spec.log_dir / "..").lexically_normal()}};
  }
  return settings;
}

}  // namespace

void add_hooks(GroupSpec& spec, const RunTask& task, const Grant& grant, int stage) {
  const Config& config = task.run.config;
  if (task.projected) {
    const int rank = rank_of_stage(config, stage);
    spec.has_real_loss = false;
    spec.job[protocol::kProjectedRankKey] = rank;
    if (config.backend == BackendKind::cuda) add_standin(spec, task, grant, rank);
  }
  if (task.command.empty()) return;
  spec.own_launcher = config.launcher == Launcher::own;
  spec.ranks_given = task.run.uses("ranks");
  if (config.measure || !config.step_pattern.empty()) {
    check_launched_once(task);
    spec.goal = {config.warmup, config.steps, config.duration_s, config.step_pattern};
  }
  if (!config.measure && !spec.own_launcher) return;
  const fs::path folder = shipped_path("python");
  // Without the hook, a projected program would wait for its peers for ever.
  if (!fs::exists(folder / "sitecustomize.py")) {
    throw InputError(fmt::format(
        "{} is missing; copy the whole installation, not only its bin folder", folder.string()));
  }
  prepend(spec, "PYTHONPATH", folder);
  preload(spec, preloaded_path("libparorch-python-path.so"));
  spec.env["PARORCH_HOOK_FOLDER"] = folder;
  spec.env["PARORCH_HOOK"] = json_text(hook_settings(spec, task, grant));
}

}  // namespace parorch
