// All that is known of a group when it is judged. Times are seconds on the orchestrator's clock, so
// nodes need not agree on theirs.
#pragma once

#include <sys/wait.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/protocol/messages.hpp"
#include "orchestrator/classify/output_reader.hpp"

namespace parorch {

/// An end that the rank came to by itself, not by being stopped.
struct RankExit {
  int code = 0;
  int signal = 0;
  double at_s = 0;
  std::string report;                      ///< In a saved log, the line that tells of it.
  std::vector<std::string> unnamed_lines;  ///< Its node's last before that line, of no named rank.

  static RankExit of(int wait_status, double at_s) {
    return {.code = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 0,
            .signal = WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0,
            .at_s = at_s};
  }
  [[nodiscard]] bool clean() const { return code == 0 && signal == 0; }
};

/// The name of a process of which nothing is known. Its lines are quoted without it.
inline constexpr std::string_view kUnnamedProcess = "a process";

struct RankEvidence {
  std::string host;
  std::string name;  ///< In place of "rank N", for a launcher, or an unknown or projected rank.
  OutputReader output;
  std::optional<protocol::Error> error;
  double error_s = 0;
  std::optional<RankExit> exit;
  /// Under an own launcher: the end of a Python that the rank's shell script may go on from.
  std::optional<RankExit> wrapped_exit;
  bool supervised = false;
  bool oom_killed = false;  ///< The kernel had killed something beside it for memory by its end.
  bool launcher_failed = false;  ///< In a saved log: it, or a rank beside it, has failed.
  bool frozen = false;           ///< By SIGSTOP or a debugger.

  protocol::Progress progress;
  int steps_done = 0;
  std::optional<int> bad_loss_step;
  std::optional<double> heartbeat_s;  ///< The last one.
  double moved_s = 0;

  [[nodiscard]] bool failed() const { return error || (exit && !exit->clean()); }
  [[nodiscard]] bool failing() const { return failed() || output.uncaught(); }
};

/// A failure of a node or its keeper, and of no rank.
struct NodeTrouble {
  std::string host;
  std::string message;
  std::string hint;
  double at_s = 0;
};

enum class Deadline : std::uint8_t { none, timeout, stall };

struct GroupEvidence {
  std::vector<RankEvidence> ranks;
  OutputReader launcher;  ///< What srun and the keepers printed.
  std::optional<NodeTrouble> trouble;
  bool finished = false;      ///< It made the steps asked for, so nothing after them counts.
  bool has_real_loss = true;  ///< Not in a projection, whose peers' values are made up.
  Deadline deadline = Deadline::none;
  double limit_s = 0;  ///< Of the deadline that passed.
  double now_s = 0;    ///< Stands still once the group is being stopped.
  /// Read from a saved log: the times give only an order, and a rank with no exit may have ended.
  bool from_log = false;
  /// If not, that a rank logged no timeout does not show that the others waited for it.
  bool has_every_waiter = true;
  std::map<std::string, std::string> hosts_by_address;
};

}  // namespace parorch
