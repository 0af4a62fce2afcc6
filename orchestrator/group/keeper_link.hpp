// One node's keeper as the orchestrator sees it: a child process, the keeper itself or its srun,
// that speaks in frames.
#pragma once

#include <functional>
#include <memory>

#include "orchestrator/process/events.hpp"
#include "orchestrator/process/frames.hpp"
#include "orchestrator/process/spawn.hpp"

namespace parorch {

class KeeperLink {
 public:
  struct Callbacks {
    std::function<void(const Frame&)> on_frame;
    std::function<void(std::string_view)> on_stderr;
    std::function<void()> on_end;  ///< The process has been reaped.
  };

  KeeperLink(EventLoop& loop, SpawnRequest request, Callbacks callbacks);
  KeeperLink(const KeeperLink&) = delete;
  KeeperLink& operator=(const KeeperLink&) = delete;
  /// A keeper that still runs sees its input end, and kills its ranks.
  ~KeeperLink() = default;

  void send(const Frame& frame);
  /// Kills the process, and so comes to `on_end`.
  void abandon();
  [[nodiscard]] bool ended() const { return pid_ < 0; }

 private:
  Callbacks callbacks_;
  FrameReader frames_;
  pid_t pid_ = -1;
  std::unique_ptr<ByteStream> link_;
  std::unique_ptr<ByteStream> stderr_;
};

/// Kills what a killed keeper of this host left behind, known by the socket in its environment, and
/// removes that socket. Returns the processes that were still there.
std::vector<pid_t> kill_strays(const std::filesystem::path& socket);

}  // namespace parorch
