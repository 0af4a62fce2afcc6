// What a results folder is meant to hold, and who is at work on it:
//   progress/planned   the configs of the latest sweep or submission
//   progress/claim-*   the configs that a sweep process or a Slurm array has taken on
// A sweep resumes from the records alone.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "orchestrator/process/descriptor.hpp"
#include "orchestrator/record/store.hpp"
#include "orchestrator/run/task.hpp"
#include "orchestrator/slurm/client.hpp"

namespace parorch {

void write_plan(const Store& store, const std::vector<RunTask>& tasks);

/// Adds nodes to the plan: each one's blank record, by its folder's name under runs/.
void plan_node_checks(const Store& store, const std::map<std::string, NodeRecord>& blanks);

/// The blank records of the nodes that have left none since they were planned.
Records unanswered_nodes(const Store& store);

/// This process's claim, for as long as the object lives.
class ProcessClaim {
 public:
  /// First waits for every other sweep process that has claimed one of the tasks.
  ProcessClaim(const Store& store, const std::vector<RunTask>& tasks, Console& console);
  ~ProcessClaim();
  ProcessClaim(const ProcessClaim&) = delete;
  ProcessClaim& operator=(const ProcessClaim&) = delete;

 private:
  std::filesystem::path path_;
  Descriptor lock_;  ///< On the claim, which shows on any node that its process lives.
};

/// Task I of the array has every `tasks`-th config from the Ith on.
void claim_for_array(const Store& store, const SlurmJob& job, int tasks,
                     const std::vector<RunTask>& configs);

void claim_for_job(const Store& store, const SlurmJob& job, const std::string& run);

/// The run_name of each config whose claimant is still queued or running, and whether it has
/// started. Throws InputError if that is for Slurm to say and it cannot.
std::map<std::string, bool> live_claims(const Store& store);

/// For each planned config: {id, name, state, status, error}. The state is "done", "failed",
/// "running", "waiting", or "lost": no record, and nothing under way will make one. Throws
/// InputError for a folder without a plan.
Records config_states(const Store& store);

}  // namespace parorch
