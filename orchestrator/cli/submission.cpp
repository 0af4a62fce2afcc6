#include "orchestrator/cli/submission.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/analysis/hardware.hpp"
#include "common/base/error.hpp"
#include "common/base/words.hpp"
#include "orchestrator/cli/models.hpp"
#include "orchestrator/record/files.hpp"
#include "orchestrator/run/forecast.hpp"
#include "orchestrator/slurm/client.hpp"
#include "orchestrator/sweep/expand.hpp"

namespace parorch {

namespace fs = std::filesystem;

std::vector<std::string> own_flags() {
  std::vector<std::string> flags = {"--json", "--help"};
  for (const Option& option : submit_command().options) flags.push_back(option.name);
  for (const Key& key : config_keys()) flags.push_back(flag_of(key.name));
  return flags;
}

std::vector<TakenOption> take_options(const std::vector<Option>& options,
                                      std::vector<std::string>& words) {
  std::vector<TakenOption> taken;
  for (auto word = words.begin(); word != words.end() && *word != "--";) {
    const std::string name = word->substr(0, word->find('='));
    const auto option = std::ranges::find(options, name, &Option::name);
    if (option == options.end() || !name.starts_with('-')) {
      ++word;
      continue;
    }
    const bool value_follows = *word == name && !option->placeholder.empty();
    if (value_follows && word + 1 == words.end()) throw InputError(name + " needs a value");
    const auto end = word + (value_follows ? 2 : 1);
    taken.push_back(
        {name,
         value_follows ? word[1] : word->substr(std::min(word->size(), name.size() + 1)),
         {word, end}});
    word = words.erase(word, end);
  }
  return taken;
}

std::vector<RunTask> tasks_for_cluster(Session& session, const SweepFile& file,
                                       const Arguments& arguments) {
  const Json& flags = arguments.keys;
  const auto lacks_ranks = [&](const Json& keys) {
    return field(flags.contains("ranks") ? flags : keys, "ranks").is_null();
  };
  if (std::ranges::any_of(file.matrix, lacks_ranks) ||
      std::ranges::any_of(file.include, lacks_ranks)) {
    throw InputError(
        fmt::format("{} does not give ranks, and the compute nodes' GPUs cannot be counted from "
                    "here; pass --ranks",
                    file.path.string()));
  }
  fetch_configs(session, file, flags);
  std::vector<RunTask> tasks =
      expand_sweep(file, flags, [](const Json& /*keys*/) { return kComputeNode; });
  announce_models(session, tasks);
  check_files(tasks);
  if (arguments.has("--hardware")) {
    attach_hardware(session, tasks, arguments.text("--hardware"), arguments.has("--project"));
  } else if (arguments.has("--project")) {
    throw InputError(
        "--project needs a profile, and the compute nodes' GPUs cannot be seen from here; pass "
        "--hardware with a file from parorch probe, or one of " +
        joined(built_in_hardware_names()));
  }
  return tasks;
}

Submission submission_of(const Arguments& arguments, const std::string& name, const Store& store,
                         const std::vector<std::string>& words) {
  Submission submission{.name = name,
                        .results = fs::absolute(store.folder()).lexically_normal(),
                        .options = sbatch_options(words),
                        .setup = arguments.all("--setup"),
                        .throttle = arguments.count("--throttle", 0, 1)};
  for (const char* flag : {"--retry", "--retries"}) {
    for (const std::string& value : arguments.all(flag))
      submission.sweep_flags.insert(submission.sweep_flags.end(), {flag, value});
  }
  for (const char* flag : {"--project", "--skip-oom"}) {
    if (arguments.has(flag)) submission.sweep_flags.emplace_back(flag);
  }
  if (const std::string hardware = arguments.text("--hardware"); !hardware.empty()) {
    // A profile that cannot be read must show here, and not in every job.
    load_hardware(hardware);
    submission.sweep_flags.insert(
        submission.sweep_flags.end(),
        {"--hardware", fs::is_regular_file(hardware) ? fs::absolute(hardware).string() : hardware});
  }
  if (arguments.has("--output"))
    submission.merge_flags = {"--output", fs::absolute(arguments.text("--output"))};
  return submission;
}

Json send_merge(Session& session, const Submission& submission,
                const std::vector<std::string>& ids) {
  const fs::path script = submission.folder / "merge.sbatch";
  replace_file(script, merge_script(submission, ids));
  try {
    return submit_script(script).id;
  } catch (const InputError& error) {
    session.console.warning(
        fmt::format("{}\nThe tasks keep results.json up to date without it", error.what()));
    return nullptr;
  }
}

fs::path next_submission_folder(const Submission& submission) {
  const fs::path folders = submission.results / kSubmissionsFolder;
  return folders / std::to_string(next_number(folders));
}

void print_scripts(const Arguments& arguments, const std::vector<std::string>& scripts) {
  print(arguments.has("--json") ? json_text({{"scripts", scripts}}, 1) + "\n"
                                : joined(scripts, "\n"));
}

}  // namespace parorch
