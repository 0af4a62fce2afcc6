// parorch sweep: every config of a sweep file.
#include <fmt/format.h>

#include <algorithm>

#include "common/base/terminal.hpp"
#include "common/base/words.hpp"
#include "orchestrator/cli/models.hpp"
#include "orchestrator/cli/report.hpp"
#include "orchestrator/cli/running.hpp"
#include "orchestrator/record/record_json.hpp"
#include "orchestrator/record/secrets.hpp"
#include "orchestrator/report/report.hpp"
#include "orchestrator/run/forecast.hpp"
#include "orchestrator/slurm/ledger.hpp"
#include "orchestrator/slurm/script.hpp"
#include "orchestrator/sweep/expand.hpp"

namespace parorch {
namespace {

/// Neighbours in a sweep differ in few keys, so only those are put into words again.
std::string configs_text(const std::vector<RunTask>& tasks) {
  const std::vector<Key>& keys = config_keys();
  std::vector<Json> values(keys.size());
  std::vector<std::string> members(keys.size());
  std::string text = "[";
  for (const RunTask& task : tasks) {
    text += text.size() == 1 ? "\n" : ",\n";
    for (std::size_t i = 0; i < keys.size(); ++i) {
      if (Json value = keys[i].codec.write(task.run.config);
          members[i].empty() || value != values[i]) {
        members[i] = fmt::format("{}\"{}\":{}", i == 0 ? '{' : ',', keys[i].name,
                                 json_text(keys[i].name == "env" ? shown_env(value) : value));
        values[i] = std::move(value);
      }
      text += members[i];
    }
    text += '}';
    if (&task == tasks.data()) text.reserve(text.size() * tasks.size() * 9 / 8);
  }
  text += "\n]\n";
  return text;
}

void list(const Arguments& arguments, const std::vector<RunTask>& tasks) {
  if (arguments.has("--json")) return print(configs_text(tasks));
  const std::vector<std::string> names = task_names(tasks);
  std::vector<std::vector<std::string>> rows = {
      {"id", "backend", "ranks", "global batch", "seq", "config"}};
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    const Resolved& run = tasks[i].run;
    const Config& config = run.config;
    const std::string name =
        names[i] + (tasks[i].problem.empty() ? "" : "; invalid: " + tasks[i].problem);
    rows.push_back({run.id, config.backend == BackendKind::cuda ? "cuda" : "cpu",
                    std::to_string(config.ranks),
                    run.knows_batch() ? std::to_string(config.global_batch) : "-",
                    run.uses("seq") ? std::to_string(config.seq) : "-", name});
  }
  print(format_columns(rows, "rlrrrl") + counted(tasks.size(), "config") + "\n");
}

std::string tally(const TrainingRecords& records, std::size_t configs, const Store& store) {
  std::map<std::string, int, std::greater<>> counts;
  for (const TrainingRecord& record : records) ++counts[record.status.text()];
  std::vector<std::string> parts;
  parts.reserve(counts.size() + 1);
  for (const auto& [status, count] : counts) parts.push_back(fmt::format("{} {}", count, status));
  if (records.size() < configs)
    parts.push_back(fmt::format("{} left for the same command to run", configs - records.size()));
  return fmt::format("{}: {}. Records: {}\n", counted(configs, "config"), joined(parts),
                     store.results_file().string());
}

bool is_snapshot(const std::filesystem::path& file, const Store& store) {
  std::error_code absent;
  return std::filesystem::equivalent(file.parent_path().parent_path(),
                                     store.folder() / kSubmissionsFolder, absent);
}

int sweep(Session& session, const Arguments& arguments) {
  const bool dry_run = arguments.has("--dry-run");
  RunPolicy policy = policy_of(arguments);
  policy.sweep = true;
  policy.fresh = dry_run;
  const SiteOf site_of = [&](const Json& keys) {
    Site site = session.host.site(keys);
    site.cores = std::max(1, site.cores / policy.jobs);
    return site;
  };
  SweepFile file = read_sweep_file(arguments.text("FILE"));
  const std::string name = file.name;
  const std::filesystem::path path = file.path;
  fetch_configs(session, file, arguments.keys);
  std::vector<RunTask> all = expand_sweep(std::move(file), arguments.keys, site_of);
  announce_models(session, all);
  if (dry_run) all = dry_run_tasks(all, arguments.keys, site_of);
  if (arguments.has("--list")) {
    list(arguments, shard_of(std::move(all), arguments.text("--shard", "0/1")));
    return 0;
  }
  std::vector<RunTask> tasks = shard_of(all, arguments.text("--shard", "0/1"));

  check_runnable(
      session, tasks,
      {"parorch submit queues the sweep on Slurm, and --list shows its configs",
       "--dry-run tries each layout on the tiny model, and --backend cpu runs the sweep as it is"});
  const bool project = arguments.has("--project");
  attach_hardware(session, all, arguments.text("--hardware"), project);
  tasks = shard_of(all, arguments.text("--shard", "0/1"));
  const auto output = output_of(arguments);
  const Store store(
      sweep_folder(arguments, name + (dry_run ? "-dry-run" : "") + (project ? "-projected" : "")),
      session.console.warnings());
  store.create();
  // An array's task sees only a part of the sweep, and `submit` has kept the books for it.
  std::optional<ProcessClaim> claim;
  if (!is_snapshot(path, store)) {
    claim.emplace(store, tasks, session.console);
    write_plan(store, all);
  }
  const RunResult result = run_tasks(session, tasks, store, policy);

  const Records records = records_json(result.records);
  const std::string table =
      records.empty() ? "" : "\n" + terminal_text(report::Report(name, records)) + "\n";
  print_result(arguments, array_text(records),
               table + tally(result.records, tasks.size(), store) + leave_report(session, store));
  if (output) output->add(records);
  if (result.error) std::rethrow_exception(result.error);
  const bool all_ok = std::ranges::all_of(
      result.records, [](const TrainingRecord& record) { return record.status == Status::ok; });
  return all_ok || !arguments.has("--strict") ? 0 : 1;
}

}  // namespace

Command sweep_command() {
  return {
      "sweep",
      "Run every config of a JSON or YAML file, and rank them; the same command resumes",
      {{"Rank your script's settings, with any model. If mine.yaml has\n"
        "  #   defaults:\n"
        "  #     command: [python, train.py, '--batch-size={batch}', '--optimizer={optimizer}']\n"
        "  #   matrix: {batch: [8, 32], params.optimizer: [adam, sgd]}",
        "parorch sweep mine.yaml --gpus 2 --measure"},
       {"Show what a file would run, and run nothing", "parorch sweep full --list"},
       {"A flag replaces the file's values of that key",
        "parorch sweep full --model 1.3B --steps 50"}},
      "sweeps.md",
      {{"FILE", "",
        "The sweep file, or the name of a shipped one: full, quick. A config key given as a "
        "flag replaces its values"},
       {"--list", "", "Print the configs and run none"},
       dry_run_option(),
       hardware_option(),
       project_option(),
       skip_oom_option(),
       {"--strict", "", "Exit with 1 unless every config ends ok"},
       sweep_out_option(),
       output_option(),
       retry_option(),
       retries_option(),
       jobs_option(),
       {"--shard", "I/N", "Run only every Nth config, from the Ith on; I counts from 0"}},
      true,
      sweep};
}

}  // namespace parorch
