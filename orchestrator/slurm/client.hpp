// Asks Slurm through its own commands.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace parorch {

/// Whether its commands are on PATH.
bool has_slurm();

/// Throws InputError unless they are.
void require_slurm();

struct SlurmJob {
  std::string id;
  std::string cluster;  ///< Empty unless --clusters chose one.
};

/// Throws InputError with sbatch's words.
SlurmJob submit_script(const std::filesystem::path& script);

/// The most tasks that one array may have; Slurm's default where it cannot be asked.
int max_array_tasks();

/// The names in a list such as "n[1-4],big". Throws InputError.
std::vector<std::string> node_names(const std::string& list);

/// The state of each node, such as "idle" or "drained*"; only of the partition's, and on the
/// cluster, where those are not empty. Throws InputError.
std::map<std::string, std::string> node_states(const std::string& partition,
                                               const std::string& cluster);

/// The state of each job that is still to run or running, such as "PENDING", by its id. An array's
/// task is also there as "ARRAY_INDEX". Throws InputError.
std::map<std::string, std::string> unfinished_jobs(const std::string& comma_separated_ids,
                                                   const std::string& cluster);

}  // namespace parorch
