// Runs tasks to their records: the one path behind run, exec, sweep and verify.
#pragma once

#include <set>
#include <stdexcept>

#include "orchestrator/group/group.hpp"
#include "orchestrator/record/store.hpp"
#include "orchestrator/run/task.hpp"

namespace parorch {

/// A signal came, and every group has been stopped: exit code 128 + `signal`.
class Interrupted : public std::runtime_error {
 public:
  explicit Interrupted(int number) : std::runtime_error("interrupted"), signal(number) {}
  int signal;
};

struct RunPolicy {
  /// A config with a record from this kind of machine is done, and one that cannot start here gets
  /// an `invalid` record. Otherwise the first is run again and the second is an InputError.
  bool sweep = false;
  bool fresh = false;      ///< Even in a sweep, no earlier record counts.
  bool quiet = false;      ///< The caller says how a sweep's configs have ended.
  bool skip_oom = false;   ///< A config that is certain not to fit gets its record without a run.
  std::set<Status> retry;  ///< Earlier outcomes that do not count as done.
  int retries = 0;         ///< Further attempts, at once, after NCCL-crash or timeout.
  int jobs = 1;

  /// Whether an earlier record says nothing of a run: it is invalid, or an OOM that was only
  /// predicted and is now to be tried.
  [[nodiscard]] bool ignores(const TrainingRecord& record) const;
  /// Whether an earlier record does not count as done.
  [[nodiscard]] bool wants_again(const TrainingRecord& record) const;
};

struct RunResult {
  TrainingRecords records;  ///< In the tasks' order; only of those that got one.
  /// Interrupted, WriteError or InputError, if one ended the run early.
  std::exception_ptr error;
};

/// Saves each record as soon as it exists, and keeps the store's results.json up to date.
RunResult run_tasks(Session& session, const std::vector<RunTask>& tasks, const Store& store,
                    const RunPolicy& policy = {});

/// One task as one group, without a record. `log_dir` is made if need be. Throws Interrupted, and
/// InputError if the group cannot start here.
GroupOutcome run_group(Session& session, const RunTask& task, const std::filesystem::path& log_dir,
                       const std::string& title = "");

/// Throws InputError if the task could not start on this machine: too few GPUs or nodes, or no such
/// program.
void require_startable(Session& session, const RunTask& task);

/// Whether the record was made from other files than the task would read now, and says so if it
/// was.
bool inputs_changed(Session& session, const RunTask& task, const TrainingRecord& record);

}  // namespace parorch
