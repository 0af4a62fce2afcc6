#include "orchestrator/group/keeper_link.hpp"

#include <sys/wait.h>

#include <csignal>

#include "common/protocol/messages.hpp"
#include "orchestrator/process/process_table.hpp"

namespace parorch {
namespace {

/// Only ranks that ask for far more than they read can fill this.
constexpr std::size_t kMaxUnsentBytes = 8 * protocol::kMaxLineBytes;

}  // namespace

KeeperLink::KeeperLink(EventLoop& loop, SpawnRequest request, Callbacks callbacks)
    : callbacks_(std::move(callbacks)) {
  DescriptorPair link = make_socket_pair();
  DescriptorPair errors = make_pipe();
  request.in = link.child.get();
  request.out = link.child.get();
  request.err = errors.child.get();
  pid_ = spawn(request);
  link_ = open_stream(
      loop, std::move(link.parent),
      [this](std::string_view bytes) { frames_.feed(bytes, callbacks_.on_frame); },
      [this] { abandon(); });
  stderr_ = open_stream(loop, std::move(errors.parent), callbacks_.on_stderr, [] {});
}

void KeeperLink::send(const Frame& frame) {
  if (ended()) return;
  if (frame.kind == FrameKind::data && link_->unsent_bytes() > kMaxUnsentBytes) return;
  link_->write(std::make_shared<const std::string>(encode_frame(frame)));
}

void KeeperLink::abandon() {
  if (ended()) return;
  // Where the link has ended the process is already on its way out, and this changes nothing.
  kill(pid_, SIGKILL);
  while (waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) {
  }
  pid_ = -1;
  stderr_->drain();
  stderr_.reset();
  link_.reset();
  callbacks_.on_end();
}

std::vector<pid_t> kill_strays(const std::filesystem::path& socket) {
  std::vector<pid_t> strays =
      processes_with(std::string(protocol::kSocketVariable) + "=" + socket.string());
  for (const pid_t pid : strays) kill(pid, SIGKILL);
  unlink(socket.c_str());
  rmdir(socket.parent_path().c_str());
  return strays;
}

}  // namespace parorch
