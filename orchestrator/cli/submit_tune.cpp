// parorch submit tune: the trials of `parorch tune` in one Slurm job.
#include <fmt/format.h>

#include <algorithm>

#include "common/base/words.hpp"
#include "common/plan/layouts.hpp"
#include "orchestrator/cli/submission.hpp"
#include "orchestrator/cli/tune_job.hpp"
#include "orchestrator/plan/measured.hpp"
#include "orchestrator/record/files.hpp"
#include "orchestrator/run/forecast.hpp"
#include "orchestrator/slurm/client.hpp"
#include "orchestrator/slurm/spelling.hpp"
#include "orchestrator/sweep/shipped.hpp"

namespace parorch {
namespace {

/// Moves what is tune's out of `words`, which keeps sbatch's.
Arguments tune_arguments(Arguments arguments, std::vector<std::string>& words) {
  const auto dashes = std::ranges::find(words, "--");
  arguments.rest.assign(dashes == words.end() ? dashes : dashes + 1, words.end());
  words.erase(dashes, words.end());
  if (!words.empty() && !words.front().starts_with('-')) {
    arguments.given["SWEEP"] = {std::filesystem::absolute(locate_sweep(words.front()))};
    words.erase(words.begin());
  }
  std::vector<Option> options = tune_command().options;
  std::erase_if(options,
                [](const Option& option) { return option.name == "--export"; });  // sbatch's.
  for (const TakenOption& option : take_options(options, words))
    arguments.given[option.name].push_back(option.value);
  return arguments;
}

}  // namespace

int submit_tune(Session& session, const Arguments& arguments) {
  std::vector<std::string> words(arguments.rest.begin() + 1, arguments.rest.end());
  const Arguments own = tune_arguments(arguments, words);
  check_sbatch_spelling(words, own_flags());
  for (const char* flag :
       {"--next", "--output", "--skip-oom", "--throttle", "--configs-per-task"}) {
    if (own.has(flag)) throw InputError(fmt::format("submit tune has no option {}", flag));
  }
  if (!own.has("--hardware") && own.keys.value("backend", Json()) != "cpu")
    throw InputError(
        "submit tune needs --hardware, since the compute nodes' GPUs cannot be seen from here");
  const Hardware hardware = hardware_to_tune_on(session, own);
  const SiteOf site_of = [](const Json& /*keys*/) { return kComputeNode; };
  const TuneJob tuned = tune_job(session, own, hardware, site_of);
  const int trials =
      std::min<int>(own.count("--trials", tuned.usual_trials(), 1), std::ssize(tuned.layouts));
  // A file that cannot be read must show here, and not after the queue.
  read_measurements(own.all("--measured"), tuned.job, session.console.warnings());
  // Any trial needs what the first few do.
  std::vector<RunTask> tasks;
  tasks.reserve(trials);
  for (int i = 0; i < trials; ++i) tasks.push_back(tuned.task(i, site_of));
  if (!tasks.front().problem.empty()) throw InputError(tasks.front().problem);
  check_files(tasks);
  if (own.has("--hardware"))
    attach_hardware(session, tasks, own.text("--hardware"), own.has("--project"));
  const SlurmArray need =
      plan_arrays(tasks, policy_of(own).retries, trials, max_array_tasks()).front();

  const Store store(sweep_folder(own, tuned.name), session.console.warnings());
  Submission submission = submission_of(own, tuned.name, store, words);
  std::vector<std::string> command = {"tune"};
  if (own.has("SWEEP")) command.push_back(own.text("SWEEP"));
  command.insert(command.end(), {"--trials", std::to_string(trials)});
  for (const std::string& path : own.all("--measured"))
    command.insert(command.end(), {"--measured", std::filesystem::absolute(path)});
  if (own.has("--host-memory"))
    command.insert(command.end(), {"--host-memory", own.text("--host-memory")});
  const auto script = [&] {
    return tune_script(submission, need, command, flags_of(own.keys), own.rest);
  };
  submission.folder = next_submission_folder(submission);
  if (own.has("--print")) {
    print_scripts(own, {script()});
    return 0;
  }
  require_slurm();
  store.create();
  submission.folder = claim_numbered(submission.results / kSubmissionsFolder);
  const std::filesystem::path file = submission.folder / "tune.sbatch";
  replace_file(file, script());
  const SlurmJob job = submit_script(file);
  print_result(
      own,
      json_text(
          {{"out", submission.results.string()}, {"job_id", job.id}, {"script", file.string()}},
          1) +
          "\n",
      fmt::format("job {}: at most {}; its log in {} ends with the winner\n", job.id,
                  counted(trials, "trial"), submission.folder.string()));
  return 0;
}

}  // namespace parorch
