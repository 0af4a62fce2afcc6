// What a job's logs show, before it is known which rank each part belongs to.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "orchestrator/classify/evidence.hpp"

namespace parorch::diagnose {

inline constexpr int kUnknown = -1;
/// A larger number is no rank, and would only cost memory.
inline constexpr int kMostRanks = 1 << 16;

/// As much as a line tells of a process.
struct Identity {
  /// What keeps its lines apart from those of other nodes: an srun task, a host or a file. Empty if
  /// nothing does.
  std::string node;
  std::string host;
  int task = kUnknown;  ///< srun's, which is a rank or a node's launcher.
  int rank = kUnknown;
  int local_rank = kUnknown;
  int pid = kUnknown;
  int device = kUnknown;  ///< Its GPU, which is the local rank unless each sees only its own.

  /// Whether it is one process, and not whichever of its node.
  [[nodiscard]] bool is_one() const { return rank >= 0 || local_rank >= 0 || pid >= 0; }
  auto operator<=>(const Identity&) const = default;
};

inline std::string task_node(int task) { return "#" + std::to_string(task); }

/// The lines of one file that have the same prefixes.
struct Source {
  Identity who;
  OutputReader output;
  int communicator_rank = kUnknown;  ///< In the largest that NCCL has logged for it.
  int communicator_size = 0;
};

/// What a launcher, a shell or the kernel says of a process.
struct Mention {
  std::optional<RankExit> exit;
  LineOrigin exit_origin;
  bool stopped = false;  ///< Its launcher ended it, after another had failed.
  bool spawned = false;  ///< One of its launcher's ranks, whose pids rise with their local ranks.
};

struct JobLog {
  std::deque<Source> sources;
  std::map<Identity, Mention> mentions;
  OutputReader scheduler;  ///< The lines of Slurm and the kernel.
  std::map<std::string, std::string> hosts_by_address;
  int world_size = 0;          ///< 0 unless a line gives it.
  bool has_launchers = false;  ///< So an srun task is not a rank.
  bool deduplicated = false;   ///< Ray has printed an error once for several ranks.
  bool finished = false;       ///< A line says that the training came to its end.
  std::vector<std::string> notes;
};

}  // namespace parorch::diagnose
