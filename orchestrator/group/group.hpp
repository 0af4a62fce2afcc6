// Runs one group of ranks to its end and says what happened. Nothing of the group outlives it.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/protocol/messages.hpp"
#include "orchestrator/binding/plan.hpp"
#include "orchestrator/classify/verdict.hpp"

namespace boost::asio {
class io_context;
}

namespace parorch {

/// What one rank said before it ended.
struct RankReport {
  std::string host;
  std::vector<protocol::Step> steps;
  Json figures = Json::object();
  std::vector<double> step_ends_s;  ///< When each of `steps` came in, on a clock that groups share.
  Json binding;                     ///< A RankBinding; null if the rank was not bound.
};

struct GroupSpec {
  std::vector<std::string> command;  ///< Started `ranks` times under torchrun's contract.
  int ranks = 1;
  std::map<std::string, std::string> env;  ///< Over the inherited environment.
  Json job;                                ///< Stored under protocol::kJobKey.
  double timeout_s = 0;                    ///< 0 for none, and likewise the next.
  double stall_timeout_s = 0;
  std::filesystem::path log_dir;  ///< Exists; gets rank<N>.log.
  /// Called as the slowest rank's phase or step changes.
  std::function<void(const std::string& phase, int step)> on_progress;
  /// Above 1, srun spreads the ranks evenly over the first nodes of this Slurm allocation.
  int nodes = 1;
  /// Ranks outnumber their GPUs: each then poses as a host of its own, which NCCL accepts.
  bool share_gpus = false;
  double kill_timeout_s = 30;  ///< A process that outlasts SIGKILL for this long is a survivor.
  double node_timeout_s = 30;  ///< A node that is silent for this long is lost.
  std::optional<BindRequest> bind;
};

struct GroupOutcome {
  bool interrupted = false;  ///< Stopped from outside: there is no verdict to record.
  Status status = Status::ok;
  std::string error;  ///< One line for a person; empty if ok.
  std::optional<Failure> failure;
  std::vector<RankReport> ranks;
  std::vector<int> survivors;  ///< Processes that could not be killed, and may hold their GPUs.
  double wall_s = 0;
};

class RunningGroup {
 public:
  virtual ~RunningGroup() = default;
  /// Ends the group within 3 s; its outcome is `interrupted`.
  virtual void interrupt() = 0;
  /// What a rank has said so far. Only during `on_progress`.
  [[nodiscard]] virtual const RankReport& report(int rank) = 0;
};

/// Calls `on_done` once, from `io`, when no process of the group is left. Several groups may run at
/// once. Throws InputError, with nothing started, if the command cannot be found or executed.
std::shared_ptr<RunningGroup> start_group(boost::asio::io_context& io, GroupSpec spec,
                                          std::function<void(GroupOutcome)> on_done);

}  // namespace parorch
