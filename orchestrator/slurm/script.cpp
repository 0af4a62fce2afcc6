#include "orchestrator/slurm/script.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "common/base/error.hpp"
#include "common/base/words.hpp"
#include "orchestrator/host/environment.hpp"
#include "orchestrator/record/store.hpp"

namespace parorch {
namespace {

using Words = std::vector<std::string>;

/// The starts of the options that ask for one thing. Slurm refuses some of them side by side.
using OptionFamily = std::array<std::string_view, 16>;
constexpr OptionFamily kGpus = {"--gpus", "-G", "--tres-per-task"};
constexpr OptionFamily kGres = {"--gres "};
constexpr OptionFamily kCores = {"--cpus-per-", "-c"};
constexpr OptionFamily kMemory = {"--mem ", "--mem-per-"};
constexpr OptionFamily kTime = {"--time ", "-t"};
constexpr OptionFamily kTasks = {"--ntasks", "-n", "-N"};
constexpr OptionFamily kName = {"--job-name", "-J"};
constexpr OptionFamily kOfArraysOnly = {
    "--exclusive",  "--dependency", "-d",         "--time-min", "--gres",
    "--gpu-",       "--tres-",      "--mem-bind", "--mincpus",  "--sockets-per-",
    "--cores-per-", "--nodelist",   "-w",         "--signal"};

bool belongs(const SbatchOption& option, const OptionFamily& family) {
  const std::string name = option.front().substr(0, option.front().find('=')) + " ";
  return std::ranges::any_of(
      family, [&](std::string_view start) { return !start.empty() && name.starts_with(start); });
}

bool any_belongs(const std::vector<SbatchOption>& options, const OptionFamily& family) {
  return std::ranges::any_of(options,
                             [&](const SbatchOption& option) { return belongs(option, family); });
}

/// A task is a whole node's ranks here, and sees only the task's GPUs.
void check_gpus_per_task(const std::vector<SbatchOption>& options, const SlurmArray& array) {
  const auto shares = [](const RunTask& task) { return task.run.config.share_gpus; };
  if (any_belongs(options, kTasks) || std::ranges::all_of(array.configs, shares)) return;
  for (const SbatchOption& option : options) {
    if (!belongs(option, {"--gpus-per-task"})) continue;
    const std::string& value = option.back();
    if (std::strtol(&value[value.find_last_of("=:") + 1], nullptr, 10) >= array.request.gpus)
      continue;
    throw InputError(fmt::format(
        "{0} is too few: one task starts all {1} ranks of a node. Leave it out, or pass "
        "--gpus-per-node {1}",
        joined(option, " "), array.request.gpus));
  }
}

/// Slurm takes only the last --gres, so one that names no GPU gets ours. Returns the user's options
/// with the GPUs asked for.
std::vector<SbatchOption> with_gpus(std::vector<SbatchOption> options, int gpus) {
  const auto names_gpus = [](const SbatchOption& option) {
    return belongs(option, kGpus) && joined(option).find("gpu") != std::string::npos;
  };
  if (gpus == 0 || any_belongs(options, {"-G"}) || std::ranges::any_of(options, names_gpus))
    return options;
  const std::string ours = fmt::format("gpu:{}", gpus);
  if (!any_belongs(options, kGres)) options.insert(options.begin(), {"--gres=" + ours});
  for (SbatchOption& option : options) {
    const auto has = [&](const char* text) {
      return option.back().find(text) != std::string::npos;
    };
    if (belongs(option, kGres) && !has("gpu") && !has("shard") && !has("mps"))
      option.back() += "," + ours;
  }
  return options;
}

std::string shell_words(Words words) {
  std::ranges::transform(words, words.begin(), shell_word);
  return joined(words, " ");
}

/// sbatch reads its lines itself: quotes group, a backslash escapes, and nothing is expanded.
std::string directive(const SbatchOption& option) {
  std::string line = "#SBATCH";
  for (const std::string& word : option) {
    if (word.find_first_of("\r\n") != std::string::npos) {
      throw InputError(fmt::format("Slurm cannot take a line break in \"{}\"", word));
    }
    std::string escaped;
    for (const char letter : word)
      escaped.append(letter == '"' || letter == '\\' ? 1 : 0, '\\').push_back(letter);
    line += shell_word(word) == word ? fmt::format(" {}", word) : fmt::format(" \"{}\"", escaped);
  }
  return line + "\n";
}

/// Slurm fills in "%" patterns anywhere in a log's path, unless the path has a backslash: then it
/// only unescapes, and the jobs have to share one log.
std::string log_path(const std::string& folder, const std::string& pattern) {
  const char special = folder.find('\\') == std::string::npos ? '%' : '\\';
  std::string path;
  for (const char letter : folder) path.append(letter == special ? 2 : 1, letter);
  return fmt::format("{}/{}", path, special == '%' ? pattern : "jobs.log");
}

std::string script(const Submission& submission, std::vector<SbatchOption> options,
                   const std::string& log, const std::string& command) {
  options.insert(options.begin(),
                 {{"--output=" + log_path(submission.folder, log)}, {"--open-mode=append"}});
  std::string text = "#!/bin/bash\n";
  for (const SbatchOption& option : options) text += directive(option);
  text += fmt::format("\nset -e\ncd {}\n", shell_words({std::filesystem::current_path()}));
  for (const std::string& line : submission.setup) text += line + "\n";
  return fmt::format("{}exec {} {}\n", text, shell_words({own_program()}), command);
}

/// What the array needs and the user did not ask for otherwise, and then the user's own options.
std::vector<SbatchOption> job_options(const Submission& submission, const SlurmArray& array) {
  constexpr double kSpareS = 120;  // For set-up, and for cleaning up after a timeout.
  const SlurmRequest& request = array.request;
  std::vector<SbatchOption> options = {{fmt::format("--nodes={}", request.nodes)}};
  const auto ask = [&](const OptionFamily& family, const std::string& word) {
    if (!any_belongs(submission.options, family)) options.push_back({word});
  };
  ask(kName, "--job-name=" + safe_file_name(submission.name));
  ask(kTasks, "--ntasks-per-node=1");
  ask(kCores, fmt::format("--cpus-per-task={}", request.cores));
  ask(kMemory, fmt::format("--mem={}M", ceil_div(request.memory_bytes, 1 << 20)));
  const auto configs = static_cast<double>(ceil_div(std::ssize(array.configs), array.tasks));
  if (request.seconds > 0)
    ask(kTime, fmt::format("--time={:.0f}", std::ceil((configs * request.seconds + kSpareS) / 60)));
  check_gpus_per_task(submission.options, array);
  std::ranges::move(with_gpus(submission.options, request.gpus), std::back_inserter(options));
  return options;
}

}  // namespace

std::vector<SbatchOption> sbatch_options(const Words& words) {
  std::vector<SbatchOption> options;
  for (const std::string& word : words) {
    if (word.starts_with('-')) {
      options.push_back({word});
    } else if (!options.empty() && options.back().size() == 1 &&
               options.back()[0].find('=') == std::string::npos) {
      options.back().push_back(word);
    } else {
      throw InputError(fmt::format("submit does not expect \"{}\"; see --help", word));
    }
    if (belongs(options.back(), {"--array", "-a", "--wrap"})) {
      throw InputError(
          fmt::format("submit makes the array and its script, so it cannot pass {} on; see "
                      "--throttle and --configs-per-task",
                      word));
    }
  }
  return options;
}

std::string snapshot_text(const SlurmArray& array) {
  Records entries;
  for (const RunTask& task : array.configs) {
    const Json config = task.run.config;
    Json& keys = entries.emplace_back(task.run.given);
    keys["backend"] = config["backend"];
    for (const char* path : {"model", "tokens", "adapter"}) {
      if (keys.contains(path)) keys[path] = config[path];
    }
  }
  return fmt::format("{{\"include\": {}}}\n", array_text(entries));
}

std::string array_script(const Submission& submission, const SlurmArray& array,
                         const std::filesystem::path& snapshot) {
  const std::string throttle =
      submission.throttle > 0 ? fmt::format("%{}", submission.throttle) : "";
  std::vector<SbatchOption> options = job_options(submission, array);
  options.insert(options.begin(), {fmt::format("--array=0-{}{}", array.tasks - 1, throttle)});
  Words command = {"sweep", snapshot, "--out", submission.results};
  command.insert(command.end(), submission.sweep_flags.begin(), submission.sweep_flags.end());
  return script(
      submission, options, "%A_%a.log",
      fmt::format("{} --shard \"$SLURM_ARRAY_TASK_ID/{}\"", shell_words(command), array.tasks));
}

std::string tune_script(const Submission& submission, const SlurmArray& need, Words command,
                        const std::string& key_flags, const Words& program) {
  command.insert(command.end(), {"--out", submission.results});
  command.insert(command.end(), submission.sweep_flags.begin(), submission.sweep_flags.end());
  return script(submission, job_options(submission, need), "%j.log",
                fmt::format("{} {}{}", shell_words(command), key_flags,
                            program.empty() ? "" : " -- " + shell_words(program)));
}

std::string node_script(const Submission& submission, const SlurmArray& need,
                        const std::string& node, const Words& check, const std::string& after) {
  std::vector<SbatchOption> options = job_options(submission, need);
  options.push_back({"--nodelist=" + node});
  if (!any_belongs(options, {"--exclusive", "--oversubscribe", "-s"}))
    options.push_back({"--exclusive"});
  // It replaces a dependency of the user's, which the job `after` has waited for.
  if (!after.empty()) options.push_back({"--dependency=afterany:" + after});
  Words command = {"accept", "--out", submission.results};
  command.insert(command.end(), check.begin(), check.end());
  return script(submission, options, safe_file_name(node) + ".log", shell_words(command));
}

std::string option_value(const std::vector<SbatchOption>& options, const std::string& name,
                         const std::string& letter) {
  std::string value;
  for (const SbatchOption& option : options) {
    const std::string& word = option.front();
    if (word == name || word == letter) {
      value = option.back();
    } else if (word.starts_with(name + "=")) {
      value = word.substr(name.size() + 1);
    } else if (word.starts_with(letter)) {
      value = word.substr(letter.size());
    }
  }
  return value;
}

std::string merge_script(const Submission& submission, const Words& job_ids) {
  std::vector<SbatchOption> options = {
      {fmt::format("--job-name={}-merge", safe_file_name(submission.name))},
      {"--dependency=afterany:" + joined(job_ids, ":")},
      {"--ntasks=1"},
      {"--mem=2G"},
      {"--time=10"}};
  for (const SbatchOption& option : submission.options) {
    const std::array families = {kGpus, kCores, kMemory, kTime, kTasks, kName, kOfArraysOnly};
    if (std::ranges::none_of(families,
                             [&](const OptionFamily& family) { return belongs(option, family); }))
      options.push_back(option);
  }
  Words command = {"merge", submission.results, "--out", submission.results};
  command.insert(command.end(), submission.merge_flags.begin(), submission.merge_flags.end());
  return script(submission, options, "merge-%j.log", shell_words(command));
}

}  // namespace parorch
