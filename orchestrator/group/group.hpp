// Runs one group of ranks to its end and says what happened. Nothing of the group outlives it.
#pragma once

#include <array>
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

/// The steps after which a program that would go on is ended.
struct StepGoal {
  int warmup = 0;
  int steps = 1;
  double duration_s = 0;  ///< If above 0, it counts in place of `steps`.
  std::string pattern;    ///< Reads them from the output; if empty, the Python hook reports them.
};

/// The place in a larger job that a group of one stands in.
struct ProjectedRank {
  int rank = 0;
  int ranks = 1;
  int node_size = 1;
};

/// In a command, stands for one of `kLaunchPlaceholders`, which only the start of a node settles.
/// No real word has a null byte.
inline std::string launch_placeholder(const std::string& name) { return '\0' + name + '\0'; }
inline constexpr std::array kLaunchPlaceholders = {"node_rank", "master_addr", "master_port"};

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
  /// The command is started once on each node, and starts the ranks itself.
  bool own_launcher = false;
  bool ranks_given = true;  ///< If not, an own launcher may start another number.
  std::optional<StepGoal> goal;
  std::optional<ProjectedRank> projected;
  bool has_real_loss = true;

  /// Whether the ranks are processes that the keepers did not start. A projection has one process.
  [[nodiscard]] bool ranks_launched() const { return own_launcher && !projected; }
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
  /// Likewise, but ranks that are training end by themselves, after the steps that they have begun.
  virtual void stop_after_step() = 0;
  /// What a rank has said so far. Only during `on_progress`.
  [[nodiscard]] virtual const RankReport& report(int rank) = 0;
};

/// Calls `on_done` once, from `io`, when no process of the group is left. Several groups may run at
/// once. Throws InputError, with nothing started, if the command cannot be found or executed.
std::shared_ptr<RunningGroup> start_group(boost::asio::io_context& io, GroupSpec spec,
                                          std::function<void(GroupOutcome)> on_done);

}  // namespace parorch
