#include "orchestrator/run/task.hpp"

#include <fmt/format.h>

#include <set>

#include "common/analysis/data_sheets.hpp"
#include "common/base/error.hpp"
#include "common/base/words.hpp"
#include "common/config/layout_options.hpp"
#include "common/data/inputs.hpp"
#include "common/data/tokens.hpp"
#include "common/model/inventory.hpp"
#include "orchestrator/group/step_pattern.hpp"
#include "orchestrator/record/table.hpp"
#include "orchestrator/run/placeholders.hpp"

namespace parorch {
namespace {

/// The worker refuses an older card that has no data sheet here.
void check_fp8(Session& session, const RunTask& task) {
  const Config& config = task.run.config;
  if (!config.fp8 || config.backend != BackendKind::cuda || !task.command.empty()) return;
  for (const auto& gpu : session.host.gpus()) {
    if (const auto sheet = data_sheet_of(gpu.name); sheet && sheet->fp8_speedup == 0) {
      throw InputError(fmt::format(
          "the {} has no fp8 matmuls, which came with Ada and Hopper; use dtype bf16", gpu.name));
    }
  }
}

void check_backend(Session& session, const RunTask& task, const OtherWays& ways) {
  constexpr std::int64_t kMostParametersOnCpu = 200'000'000;
  const auto on_cpu = [&](const std::string& text) {
    return session.host.worker_problem(BackendKind::cpu).empty() ? text : "";
  };
  const auto advice = [&] { return ways.elsewhere + on_cpu(". Here, " + ways.on_cpu); };
  const BackendKind backend = task.run.config.backend;
  const bool built_in = task.command.empty();
  const std::string problem = built_in ? session.host.worker_problem(backend) : "";
  if (backend == BackendKind::cuda) {
    if (!problem.empty())
      throw InputError(problem + on_cpu(". To train on the CPU, pass --backend cpu"));
    if (!session.host.gpus().empty()) return;
    throw InputError("backend cuda needs a GPU, and none is visible here. " + advice());
  }
  const bool asked = task.run.given.contains("backend");
  if (!problem.empty()) {
    throw InputError(asked ? problem
                           : fmt::format("there is no GPU here. {}.\nThe CPU cannot stand in: {}",
                                         ways.elsewhere, problem));
  }
  if (const std::int64_t parameters = parameter_count(task.run.model);
      built_in && !asked && parameters > kMostParametersOnCpu) {
    throw InputError(
        fmt::format("there is no GPU here, and {} has {:.2f} billion parameters: too many to "
                    "take the CPU unasked, since this may be a login node. {}",
                    task.run.model.name, static_cast<double>(parameters) / 1e9, advice()));
  }
}

/// The configs at `indices` with only their batch and what differs among them, which spares a long
/// sweep most of its JSON.
Records varying_keys(const std::vector<RunTask>& tasks, const std::vector<std::size_t>& indices) {
  std::set<std::string> given = {"batch"};
  for (const std::size_t index : indices) {
    const Json& keys = tasks[index].run.given;
    for (auto key = keys.begin(); key != keys.end(); ++key) given.insert(key.key());
  }
  std::vector<std::pair<const Key*, Json>> steady;
  for (const Key& key : config_keys()) {
    if (key.set_default != nullptr || given.contains(key.name))
      steady.emplace_back(&key, key.codec.write(tasks[indices.front()].run.config));
  }
  std::vector<const Key*> kept;
  for (const std::size_t index : indices) {
    std::erase_if(steady, [&](const auto& item) {
      const Key& key = *item.first;
      const bool keep = key.name == "batch" || key.name == "command" ||
                        key.codec.write(tasks[index].run.config) != item.second;
      if (keep) kept.push_back(&key);
      return keep;
    });
  }
  Records configs(indices.size(), Json::object());
  for (std::size_t i = 0; i < indices.size(); ++i) {
    configs[i].get_ref<Json::object_t&>().reserve(kept.size());
    const Resolved& run = tasks[indices[i]].run;
    for (const Key* key : kept) {
      const bool shown = key->name == "global_batch" ? run.knows_batch() : run.uses(key->name);
      configs[i][key->name] = shown ? key->codec.write(run.config) : Json();
    }
  }
  return configs;
}

/// Of only what was chosen: "125M zero3 (train.py)", "train.py".
std::string command_task_name(const Resolved& run) {
  std::vector<std::string> parts;
  if (run.uses("model")) parts.push_back(run.model.name);
  const auto uses = [&](const char* key) { return run.uses(key); };
  if (const std::string layout = chosen_layout(run.config, uses); !layout.empty())
    parts.push_back(layout);
  const std::string program = command_name(run.config.command);
  return parts.empty() ? program : fmt::format("{} ({})", joined(parts, " "), program);
}

void notice_idle_keys(Session& session, const std::vector<RunTask>& tasks) {
  const auto any = [&](auto holds) { return std::ranges::any_of(tasks, holds); };
  const auto notice = [&](const auto& keys, const char* when, auto acts) {
    for (const char* key : keys) {
      if (any([&](const RunTask& task) { return task.run.given.contains(key); }) &&
          !any([&](const RunTask& task) { return acts(task.run); }))
        session.console.notice(fmt::format("{} does nothing {}", key, when));
    }
  };
  notice(kCommandKeys, "without a command",
         [](const Resolved& run) { return !run.config.command.empty(); });
  notice(kLoraOptionKeys, "without --lora-rank",
         [](const Resolved& run) { return run.config.lora_rank > 0; });
  notice(kRoutingKeys, "in a model without experts", [](const Resolved& run) {
    return run.model.has_experts() || !run.config.command.empty();
  });
  notice(kZenFlowKeys, "without --offload zenflow",
         [](const Resolved& run) { return run.config.offload == Offload::zenflow; });
  for (const LayoutOption& option : kLayoutOptions) {
    const Codec& codec = find_key(option.key)->codec;
    const Json usual = codec.write(Config());
    if (any([&](const RunTask& task) { return codec.write(task.run.config) != usual; }) &&
        !any([&](const RunTask& task) { return option.acts_in(task.run.config); }))
      session.console.notice(fmt::format("{} does nothing {}", option.key, option.idle_when));
  }
}

}  // namespace

Config RunTask::seated() const {
  Config config = run.config;
  if (projected) config.ranks = config.nodes = 1;
  return config;
}

void RunTask::take_launchers_ranks(int ranks) {
  Config& config = run.config;
  config.ranks = ranks;
  if (run.given.contains("global_batch")) {
    config.batch = static_cast<int>(ceil_div(config.global_batch, ranks));
  } else {
    config.global_batch = config.batch * ranks;
  }
}

RunTask literal_task(Resolved run) {
  if (!run.config.step_pattern.empty()) check_step_pattern(run.config.step_pattern);
  std::vector<std::string> command = run.config.command;
  return {.run = std::move(run), .command = std::move(command)};
}

RunTask make_task(Resolved run) {
  RunTask task = literal_task(std::move(run));
  task.problem = layout_problem(task.run).value_or("");
  if (!task.problem.empty()) task.command.clear();
  if (!task.command.empty()) task.command = filled_command(task.run);
  return task;
}

RunTask resolve_task(Session& session, const Json& keys) {
  return make_task(resolve_config(keys, session.host.site(keys)));
}

std::vector<std::string> task_names(const std::vector<RunTask>& tasks) {
  std::vector<std::string> names;
  std::map<std::string, std::vector<std::size_t>> namesakes;
  for (const RunTask& task : tasks) {
    const Config& config = task.run.config;
    std::string name = task.run.model.name + " " + strategy_label(config);
    if (!config.command.empty()) name = command_task_name(task.run);
    namesakes[name].push_back(names.size());
    names.push_back(name);
  }
  for (const auto& [name, indices] : namesakes) {
    const std::vector<std::string> keys = distinguishing_keys(varying_keys(tasks, indices));
    for (std::size_t i = 0; i < indices.size(); ++i) {
      if (!keys[i].empty()) names[indices[i]] += " " + keys[i];
    }
  }
  return names;
}

void check_files(const std::vector<RunTask>& tasks) {
  std::set<std::string> checked;
  for (const RunTask& task : tasks) {
    if (!task.problem.empty() || !task.command.empty()) continue;
    const Config& config = task.run.config;
    const std::string reads =
        fmt::format("{} {} {} {} {} {} {}", config.model, config.adapter, config.tokens,
                    config.token_type ? static_cast<int>(*config.token_type) : -1, config.seq,
                    config.global_batch, config.warmup + config.steps);
    if (!checked.insert(reads).second) continue;
    if (!task.is_finetune) TokenSource(config, task.run.model.vocab).check_ids();
    check_weights(task.run.model);
  }
}

void check_runnable(Session& session, const std::vector<RunTask>& tasks, const OtherWays& ways) {
  bool cpu_by_default = false;
  for (const RunTask& task : tasks) {
    if (!task.problem.empty()) continue;
    check_backend(session, task, ways);
    check_fp8(session, task);
    cpu_by_default =
        cpu_by_default || (task.command.empty() && !task.run.given.contains("backend") &&
                           task.run.config.backend == BackendKind::cpu);
  }
  check_files(tasks);
  notice_idle_keys(session, tasks);
  if (cpu_by_default)
    session.console.notice("no GPU is visible, so this trains on the CPU, in fp32");
}

}  // namespace parorch
