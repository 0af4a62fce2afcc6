// parorch submit: a sweep as Slurm arrays.
#include <fmt/format.h>

#include <algorithm>

#include "common/base/error.hpp"
#include "common/base/words.hpp"
#include "orchestrator/cli/report.hpp"
#include "orchestrator/cli/running.hpp"
#include "orchestrator/cli/submission.hpp"
#include "orchestrator/record/files.hpp"
#include "orchestrator/record/record.hpp"
#include "orchestrator/record/record_json.hpp"
#include "orchestrator/run/forecast.hpp"
#include "orchestrator/run/resources.hpp"
#include "orchestrator/slurm/client.hpp"
#include "orchestrator/slurm/ledger.hpp"
#include "orchestrator/slurm/script.hpp"
#include "orchestrator/slurm/spelling.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

/// Which of sbatch's options take a value is not known here, so the file is found by its looks.
std::string take_file(std::vector<std::string>& words) {
  auto file = words.begin();
  if (file != words.end() && file->starts_with('-')) {
    file = std::ranges::find_if(words, [](const std::string& word) {
      return !word.starts_with('-') && word.ends_with(".json");
    });
  }
  if (file == words.end())
    throw InputError("name the sweep file, as in: parorch submit full --partition gpu");
  std::string path = *file;
  words.erase(file);
  return path;
}

/// The compute nodes' hardware is not known here, so a record of this build stands, and is named.
bool has_record(Session& session, const Store& store, const RunTask& task, const RunPolicy& policy,
                const Json& release) {
  TrainingRecords earlier = training_records(store.attempts(run_name(task.run)));
  std::erase_if(earlier, [&](const TrainingRecord& record) { return policy.ignores(record); });
  if (earlier.empty()) return false;
  const TrainingRecord& record = earlier.back();
  if (field(record.machine, "parorch") != release) {
    session.console.notice(
        "some records are from another build of parorch; they are kept, and their configs are sent "
        "again");
    return false;
  }
  if (const Config config = task.seated();
      config.backend == BackendKind::cuda && !config.share_gpus &&
      std::ssize(field(record.machine, "devices")) < ranks_per_node(config)) {
    session.console.notice(
        "some records are of ranks that shared a GPU; their configs are sent again");
    return false;
  }
  if (policy.wants_again(record) || inputs_changed(session, task, record)) return false;
  session.console.notice(
      fmt::format("records from {} count as done; for other hardware, choose another --out",
                  machine_name(record.gpu.text(), record.machine)));
  return true;
}

std::vector<RunTask> unsent(Session& session, const Store& store, std::vector<RunTask> tasks,
                            const RunPolicy& policy) {
  const auto claimed = live_claims(store);
  const std::array releases = {Host::release(BackendKind::cpu), Host::release(BackendKind::cuda)};
  const std::size_t all = tasks.size();
  const std::size_t invalid =
      std::erase_if(tasks, [](const RunTask& task) { return !task.problem.empty(); });
  const std::size_t done = std::erase_if(tasks, [&](const RunTask& task) {
    return has_record(session, store, task, policy,
                      releases.at(static_cast<std::size_t>(task.run.config.backend)));
  });
  const std::size_t queued = std::erase_if(
      tasks, [&](const RunTask& task) { return claimed.contains(run_name(task.run)); });
  session.console.line(
      fmt::format("{}: {} have a record, {} are queued or running, {} are invalid, {} to send",
                  counted(all, "config"), done, queued, invalid, tasks.size()));
  return tasks;
}

fs::path array_file(const Submission& submission, std::size_t index, const char* extension) {
  return submission.folder / fmt::format("array{}.{}", index + 1, extension);
}

void show_scripts(const Arguments& arguments, Submission submission,
                  const std::vector<SlurmArray>& arrays) {
  submission.folder = next_submission_folder(submission);
  std::vector<std::string> scripts;
  for (const SlurmArray& array : arrays) {
    scripts.push_back(
        array_script(submission, array, array_file(submission, scripts.size(), "sweep")));
  }
  print_scripts(arguments, scripts);
}

Json send_array(const Store& store, const Submission& submission, const SlurmArray& array,
                std::size_t index) {
  const fs::path snapshot = array_file(submission, index, "sweep");
  const fs::path script = array_file(submission, index, "sbatch");
  replace_file(snapshot, snapshot_text(array));
  replace_file(script, array_script(submission, array, snapshot));
  const SlurmJob job = submit_script(script);
  claim_for_array(store, job, array.tasks, array.configs);
  return {{"job_id", job.id},
          {"tasks", array.tasks},
          {"configs", array.configs.size()},
          {"script", script.string()}};
}

Json send(Session& session, const Store& store, Submission submission,
          const std::vector<SlurmArray>& arrays) {
  Json sent = {
      {"out", submission.results.string()}, {"arrays", Json::array()}, {"merge_job_id", nullptr}};
  if (arrays.empty()) return sent;
  submission.folder = claim_numbered(submission.results / kSubmissionsFolder);
  std::vector<std::string> ids;
  for (const SlurmArray& array : arrays) {
    try {
      sent["arrays"].push_back(send_array(store, submission, array, ids.size()));
    } catch (const InputError& error) {
      if (ids.empty()) throw;
      throw std::runtime_error(fmt::format(
          "{}\nJob {} is queued; the same command sends only the rest", error.what(), joined(ids)));
    }
    ids.push_back(sent["arrays"].back()["job_id"]);
  }
  sent["merge_job_id"] = send_merge(session, submission, ids);
  return sent;
}

int submit(Session& session, const Arguments& arguments) {
  if (arguments.text("--output").find('%') != std::string::npos)
    session.console.warning("--output is the file that records are added to; sbatch's log is -o");
  if (arguments.has("--each-node")) return submit_each_node(session, arguments);
  // A sweep file of that name wins.
  if (!arguments.rest.empty() && arguments.rest.front() == "tune" && !fs::is_regular_file("tune") &&
      !fs::exists("tune.json"))
    return submit_tune(session, arguments);
  std::vector<std::string> words = arguments.rest;
  check_sbatch_spelling(words, own_flags());
  std::erase(words, "--");
  const SweepFile file = read_sweep_file(take_file(words));
  const RunPolicy policy = policy_of(arguments);
  const std::vector<RunTask> tasks = tasks_for_cluster(session, file, arguments);
  const Store store(
      sweep_folder(arguments, file.name + (arguments.has("--project") ? "-projected" : "")),
      session.console.warnings());
  const Submission submission = submission_of(arguments, file.name, store, words);
  const std::vector<SlurmArray> arrays =
      plan_arrays(unsent(session, store, tasks, policy), policy.retries,
                  arguments.count("--configs-per-task", 1, 1), max_array_tasks());
  if (arguments.has("--print")) {
    show_scripts(arguments, submission, arrays);
    return 0;
  }
  require_slurm();
  for (const RunTask& task : tasks) {
    if (task.problem.empty() && task.command.empty()) Host::require_built(task.run.config.backend);
  }

  // A script that cannot be written must show before any other is sent.
  for (const SlurmArray& array : arrays) array_script(submission, array, {});
  const auto output = output_of(arguments);
  store.create();
  write_plan(store, tasks);
  for (const RunTask& task : tasks) {
    if (!task.problem.empty())
      static_cast<void>(
          store.save_invalid(run_name(task.run), invalid_record(task.run, task.problem)));
  }
  const Records so_far = store.write_results();
  const Json sent = send(session, store, submission, arrays);
  if (sent["merge_job_id"].is_null()) leave_report(session, store);
  if (output && sent["merge_job_id"].is_null()) {
    output->add(so_far);
    if (!arrays.empty() || !live_claims(store).empty()) {
      session.console.warning(fmt::format(
          "{0} has only the records so far; when the jobs have ended, run: parorch merge {1} "
          "--output {0}",
          shell_word(arguments.text("--output")), shell_word(store.folder())));
    }
  }
  std::string text;
  for (const Json& array : sent["arrays"]) {
    text += fmt::format("job {}: {} configs in {} tasks\n", text_field(array, "job_id"),
                        text_field(array, "configs"), text_field(array, "tasks"));
  }
  if (!sent["merge_job_id"].is_null())
    text += fmt::format("job {}: merges and writes report.html when they have ended\n",
                        text_field(sent, "merge_job_id"));
  print_result(
      arguments, json_text(sent, 1) + "\n",
      fmt::format("{}Follow it with: parorch status {}\n", text, shell_word(store.folder())));
  return 0;
}

}  // namespace

Command submit_command() {
  return {
      "submit",
      "Queue a sweep, a tune or a check of nodes in Slurm; other options go to sbatch",
      {{"A sweep, as job arrays",
        "parorch submit full --partition gpu --account lab --setup 'module load cuda'"},
       {"A tune, as one job",
        "parorch submit tune --model 6.7B --ranks 8 --hardware A100 --trials 6 --partition gpu"},
       {"The same check on each node",
        "parorch submit --each-node 'gpu[01-16]' probe --ranks 4 --partition gpu"}},
      "slurm.md",
      {{"--print", "", "Show the batch scripts and send nothing"},
       {"--setup", "LINE", "A shell line to run first in each job; may be repeated"},
       {"--throttle", "N", "Run at most N tasks of an array at once"},
       {"--configs-per-task", "N", "Give each task this many configs [1]"},
       {"--each-node", "NODES",
        "Run probe, verify, comm, a config or the FILE on each of these nodes, or all"},
       hardware_option(),
       project_option(),
       skip_oom_option(),
       sweep_out_option(),
       output_option(),
       retry_option(),
       retries_option()},
      true,
      submit,
      Rest::unknown,
      {.defaults = {{"backend", "cuda"},
                    {"ranks", "the file's; it must be given"},
                    {"share_gpus", "false"}}},
      "FILE",
      node_check_options};
}

}  // namespace parorch
