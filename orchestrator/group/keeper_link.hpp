// A group's keepers as the orchestrator sees them: one child process that speaks in frames. It is
// the keeper itself, or the srun whose step has a keeper on each node.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "orchestrator/classify/lines.hpp"
#include "orchestrator/process/events.hpp"
#include "orchestrator/process/frames.hpp"
#include "orchestrator/process/spawn.hpp"
#include "orchestrator/process/step_lines.hpp"

namespace parorch {

class KeeperLink {
 public:
  struct Callbacks {
    std::function<void(std::size_t node, const Frame&)> on_frame;
    std::function<void(std::string_view)> on_stderr;
    std::function<void(std::size_t node)> on_end;  ///< Nothing more will come from that keeper.
  };

  /// `nodes` are Slurm's names; a single one is this host, without srun.
  KeeperLink(EventLoop& loop, SpawnRequest request, const std::vector<std::string>& nodes,
             Callbacks callbacks);
  KeeperLink(const KeeperLink&) = delete;
  KeeperLink& operator=(const KeeperLink&) = delete;
  /// A keeper that still runs sees its input end, and kills its ranks.
  ~KeeperLink() = default;

  void send(std::size_t node, const Frame& frame);
  /// Gives that keeper up, and so comes to `on_end`.
  void abandon(std::size_t node);
  /// To be called often. Gives up the keepers that srun has reported lost, and kills the process if
  /// it waits only for such.
  void check();
  [[nodiscard]] bool ended(std::size_t node) const { return keepers_.at(node).ended; }
  /// Whether the process has been reaped.
  [[nodiscard]] bool ended() const { return pid_ < 0; }

 private:
  struct Keeper {
    std::string name;
    FrameReader frames;
    bool done = false;
    bool lost = false;
    bool ended = false;
  };

  void receive(std::size_t node, std::string_view bytes);
  void read_srun_line(std::string_view line);
  void kill_process();

  Callbacks callbacks_;
  std::vector<Keeper> keepers_;
  std::map<std::string, std::size_t, std::less<>> by_name_;
  StepLineReader step_lines_;
  LineSplitter srun_lines_;
  pid_t pid_ = -1;
  std::unique_ptr<ByteStream> link_;
  std::unique_ptr<ByteStream> stderr_;
};

/// Kills what a killed keeper of this host left behind, known by the socket in its environment, and
/// removes that socket. Returns the processes that were still there.
std::vector<pid_t> kill_strays(const std::filesystem::path& socket);

}  // namespace parorch
