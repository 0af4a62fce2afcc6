// parorch run and parorch exec: one config, one record.
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "common/base/error.hpp"
#include "orchestrator/cli/models.hpp"
#include "orchestrator/cli/running.hpp"
#include "orchestrator/record/files.hpp"
#include "orchestrator/record/record_json.hpp"
#include "orchestrator/record/table.hpp"
#include "orchestrator/run/forecast.hpp"
#include "orchestrator/run/trace.hpp"
#include "orchestrator/sweep/expand.hpp"

namespace parorch {
namespace {

Option out_option() { return {"--out", "DIR", "The results folder [a new one under results/]"}; }

int run_one(Session& session, const Arguments& arguments, const RunTask& task,
            const std::string& kind) {
  const RunPolicy policy = policy_of(arguments);
  std::vector<RunTask> tasks = {task};
  check_runnable(
      session, tasks,
      {"Run it on a node with a GPU, queue it with parorch submit, or predict it with parorch plan",
       "--dry-run tries the layout on the tiny model, and --backend cpu runs it as it is"});
  attach_hardware(session, tasks, arguments.text("--hardware"), arguments.has("--project"));
  require_startable(session, tasks.front());
  const auto output = output_of(arguments);
  const Store store(results_folder(arguments, kind), session.console.warnings());
  store.create();

  const RunResult result = run_tasks(session, tasks, store, policy);
  for (const TrainingRecord& record : result.records) {
    std::string text = task_names(tasks).front() + ": " + format_record(record);
    if (!result.error)
      text +=
          fmt::format("    record and logs: {}\n", (store.folder() / record.logs.text()).string());
    print_result(arguments, json_text(record_json(record), 1) + "\n", text);
    if (output) output->add(records_json(result.records));
  }
  if (result.error) std::rethrow_exception(result.error);
  return result.records.at(0).status == Status::ok ? 0 : 1;
}

std::filesystem::path trace_path(const Arguments& arguments, const Config& config) {
  if (!config.command.empty() || config.fault) {
    throw InputError("--trace needs the built-in engine, and no fault");
  }
  std::filesystem::path path = file_to_write("--trace", arguments.text("--trace"));
  if ((has_contents(path) && !is_own_trace(path)) ||
      (arguments.has("--output") &&
       path == file_to_write("--output", arguments.text("--output")))) {
    throw InputError(fmt::format(
        "--trace would replace {}, which is not a trace that parorch wrote; name another file",
        arguments.text("--trace")));
  }
  return path;
}

int run_config(Session& session, const Arguments& arguments) {
  fetch_config(session, arguments.keys);
  const Json asked = keys_with_deepspeed(session, arguments);
  RunTask task = resolve_task(session, asked);
  announce_model(session, task.run);
  if (arguments.has("--dry-run")) {
    task = dry_run_task(task.run, asked, [&](const Json& keys) { return session.host.site(keys); });
    if (!task.problem.empty()) throw InputError(task.problem);
  }
  if (arguments.has("--trace")) task.trace = trace_path(arguments, task.run.config);
  return run_one(session, arguments, task, "run");
}

int exec(Session& session, const Arguments& arguments) {
  if (arguments.rest.empty() || arguments.keys.contains("command")) {
    throw InputError(
        "exec takes its program after --, as in: parorch exec --ranks 2 -- python train.py");
  }
  Json keys = {{"timeout", 0}, {"command", arguments.rest}};
  overlay_keys(keys, arguments.keys);
  fetch_config(session, keys);
  Resolved run = resolve_defaults(keys, session.host.site(keys));
  // The words are the user's own, so braces in them are not placeholders.
  const std::set<std::string> names = std::exchange(run.placeholders, {}).values;
  const auto key = std::ranges::find_if(
      names, [](const std::string& name) { return find_key(name) != nullptr; });
  if (key != names.end())
    session.console.notice(
        fmt::format("exec leaves {{{}}} as it is; sweep and tune fill in placeholders", *key));
  if (const auto problem = layout_problem(run)) throw InputError(*problem);
  const RunTask task = literal_task(std::move(run));
  announce_model(session, task.run);
  return run_one(session, arguments, task, "exec");
}

}  // namespace

Command run_command() {
  return {"run",
          "Time one layout in the built-in engine, which needs no script",
          {{"A tiny model, split over 4 processes", "parorch run --model tiny --tp 2 --pp 2"},
           {"Project ZeRO-3 on 64 GPUs from one",
            "parorch run --model 6.7B --gpus 64 --strategy zero3 --project"}},
          "configuration.md",
          {out_option(),
           output_option(),
           retries_option(),
           dry_run_option(),
           hardware_option(),
           project_option(),
           deepspeed_option(),
           {"--trace", "FILE", "Write all ranks' timelines of one step, for ui.perfetto.dev"}},
          true,
          run_config};
}

Command exec_command() {
  return {"exec",
          "Launch your own script as torchrun would, and time it or say why it failed",
          {{"Time a few optimizer steps of an unchanged PyTorch script, and then end it",
            "parorch exec --gpus 2 --measure -- python train.py --epochs 1"},
           {"Run it as one rank of 64 on one GPU, for its memory and a projected step time",
            "parorch exec --gpus 64 --project -- python train.py"}},
          "your-script.md",
          {out_option(), output_option(), retries_option(), project_option(), hardware_option()},
          true,
          exec,
          Rest::after_dashes,
          {.without_topics = {KeyTopic::lora, KeyTopic::experts, KeyTopic::optimizer,
                              KeyTopic::offload, KeyTopic::engine},
           .without = {"command", "params"},
           .defaults = {{"model", "unknown"},
                        {"seq", "unknown"},
                        {"batch", "unknown"},
                        {"timeout", "0"},
                        {"stall_timeout", "0"}},
           .note = "The model, batch and layout options do not change your script. They describe "
                   "it, for tokens/s, MFU and predictions."}};
}

}  // namespace parorch
