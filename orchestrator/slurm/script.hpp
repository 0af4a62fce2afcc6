// The files of a submission. Every path and value in them is quoted; only set-up lines are shell.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "orchestrator/slurm/request.hpp"

namespace parorch {

/// In a results folder; it has a numbered folder for each submission.
inline constexpr const char* kSubmissionsFolder = "slurm";

/// One of sbatch's options with its value, as the user typed them: {"--qos", "high"}.
using SbatchOption = std::vector<std::string>;

/// Throws InputError for what cannot be passed on.
std::vector<SbatchOption> sbatch_options(const std::vector<std::string>& words);

struct Submission {
  std::string name;
  std::filesystem::path results;  ///< Absolute, as is the next.
  std::filesystem::path folder;   ///< For these files and the jobs' logs.
  std::vector<SbatchOption> options;
  std::vector<std::string> setup;
  std::vector<std::string> sweep_flags;
  std::vector<std::string> merge_flags;
  int throttle = 0;
};

/// A sweep file with exactly the array's configs, which needs nothing from the original.
std::string snapshot_text(const SlurmArray& array);

std::string array_script(const Submission& submission, const SlurmArray& array,
                         const std::filesystem::path& snapshot);

/// Takes the whole node, unless told otherwise, and runs `parorch accept` with `check` on it. It
/// waits for the job `after`, if that is not empty.
std::string node_script(const Submission& submission, const SlurmArray& need,
                        const std::string& node, const std::vector<std::string>& check,
                        const std::string& after);

/// Runs parorch with `command` and the submission's options, then `key_flags`, which are quoted
/// already, and then the user's `program`, if any.
std::string tune_script(const Submission& submission, const SlurmArray& need,
                        std::vector<std::string> command, const std::string& key_flags,
                        const std::vector<std::string>& program);

/// The value of the last of sbatch's options with this long or short name; empty if there is none.
std::string option_value(const std::vector<SbatchOption>& options, const std::string& name,
                         const std::string& letter);

/// Runs once all of `job_ids` have ended, in whatever way.
std::string merge_script(const Submission& submission, const std::vector<std::string>& job_ids);

}  // namespace parorch
