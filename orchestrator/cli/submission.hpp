// What the forms of `parorch submit` share: a sweep as arrays, a tune, and a check of each node.
#pragma once

#include "orchestrator/cli/running.hpp"
#include "orchestrator/slurm/script.hpp"
#include "orchestrator/sweep/sweep_file.hpp"

namespace parorch {

/// All that a login node can know of one.
inline constexpr Site kComputeNode = {.gpus = 1, .in_allocation = true};

/// Those of `submit`, keys included.
std::vector<std::string> own_flags();

struct TakenOption {
  std::string name;
  std::string value;
  std::vector<std::string> words;  ///< As typed.
};

/// Moves another command's `options` out of sbatch's `words`, up to "--".
std::vector<TakenOption> take_options(const std::vector<Option>& options,
                                      std::vector<std::string>& words);

/// Throws InputError, as does the next.
std::vector<RunTask> tasks_for_cluster(Session& session, const SweepFile& file,
                                       const Arguments& arguments);

/// `words` are for sbatch.
Submission submission_of(const Arguments& arguments, const std::string& name, const Store& store,
                         const std::vector<std::string>& words);

/// The id of the job that merges after these; null, with a warning, if Slurm refuses it.
Json send_merge(Session& session, const Submission& submission,
                const std::vector<std::string>& ids);

/// For --print: the folder that sending would make, and the scripts.
std::filesystem::path next_submission_folder(const Submission& submission);
void print_scripts(const Arguments& arguments, const std::vector<std::string>& scripts);

/// Those of the check that --each-node is to run, if `words` ask for one.
std::vector<Option> node_check_options(const std::vector<std::string>& words);

int submit_each_node(Session& session, const Arguments& arguments);
int submit_tune(Session& session, const Arguments& arguments);

}  // namespace parorch
