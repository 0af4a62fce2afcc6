#include "orchestrator/group/keeper_link.hpp"

#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "common/protocol/messages.hpp"
#include "orchestrator/process/process_table.hpp"

namespace parorch {
namespace {

/// Only ranks that ask for far more than they read can fill this.
constexpr std::size_t kMaxUnsentBytes = 8 * protocol::kMaxLineBytes;

}  // namespace

KeeperLink::KeeperLink(EventLoop& loop, SpawnRequest request, const std::vector<std::string>& nodes,
                       Callbacks callbacks)
    : callbacks_(std::move(callbacks)) {
  for (const std::string& name : nodes) {
    by_name_[name] = keepers_.size();
    keepers_.push_back({.name = name});
  }
  DescriptorPair link = make_socket_pair();
  DescriptorPair errors = make_pipe();
  request.in = link.child.get();
  request.out = link.child.get();
  request.err = errors.child.get();
  pid_ = spawn(request);
  const auto on_output = [this](std::string_view bytes) {
    if (keepers_.size() == 1) return receive(0, bytes);
    step_lines_.feed(bytes, [this](std::string_view name, std::string_view piece) {
      if (const auto found = by_name_.find(name); found != by_name_.end())
        receive(found->second, piece);
    });
  };
  const auto on_errors = [this](std::string_view bytes) {
    callbacks_.on_stderr(bytes);
    srun_lines_.feed(bytes, [this](std::string_view line) { read_srun_line(line); });
  };
  link_ = open_stream(loop, std::move(link.parent), on_output, [this] { kill_process(); });
  stderr_ = open_stream(loop, std::move(errors.parent), on_errors, [] {});
}

void KeeperLink::receive(std::size_t node, std::string_view bytes) {
  Keeper& keeper = keepers_.at(node);
  if (keeper.ended) return;
  keeper.frames.feed(bytes, [&](const Frame& frame) {
    keeper.done = keeper.done || frame.kind == FrameKind::done;
    callbacks_.on_frame(node, frame);
  });
}

/// The link stays open while any keeper lives, so only "srun: error: n2: task 1: Killed" and "srun:
/// error: Node failure on n2" tell at once that one has gone.
void KeeperLink::read_srun_line(std::string_view line) {
  constexpr std::string_view kError = "srun: error: ";
  constexpr std::string_view kFailure = "Node failure on ";
  if (!line.starts_with(kError)) return;
  line.remove_prefix(kError.size());
  const auto found =
      by_name_.find(line.starts_with(kFailure) ? line.substr(kFailure.size())
                                               : line.substr(0, line.find(": task")));
  if (found != by_name_.end()) keepers_.at(found->second).lost = true;
}

void KeeperLink::send(std::size_t node, const Frame& frame) {
  if (ended(node)) return;
  if (frame.kind == FrameKind::data && link_->unsent_bytes() > kMaxUnsentBytes * keepers_.size())
    return;
  std::string bytes = encode_frame(frame);
  if (keepers_.size() > 1) bytes = to_step_lines(keepers_[node].name, bytes);
  link_->write(std::make_shared<const std::string>(std::move(bytes)));
}

void KeeperLink::abandon(std::size_t node) {
  if (keepers_.size() == 1) return kill_process();
  if (!std::exchange(keepers_.at(node).ended, true)) callbacks_.on_end(node);
}

void KeeperLink::check() {
  for (std::size_t node = 0; node < keepers_.size() && !ended(); ++node) {
    if (!keepers_[node].lost || keepers_[node].ended) continue;
    link_->drain();  // Its last words.
    abandon(node);
  }
  const auto is_over = [](const Keeper& keeper) { return keeper.done || keeper.ended; };
  if (std::ranges::any_of(keepers_, &Keeper::ended) && std::ranges::all_of(keepers_, is_over))
    kill_process();
}

void KeeperLink::kill_process() {
  if (ended()) return;
  // Where the link has ended the process is already on its way out, and this changes nothing.
  kill(pid_, SIGKILL);
  while (waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) {
  }
  pid_ = -1;
  stderr_->drain();
  stderr_.reset();
  link_.reset();
  // Those that srun has named come first, since the others may only have gone with them.
  std::vector<std::size_t> open;
  for (std::size_t node = 0; node < keepers_.size(); ++node) {
    if (!std::exchange(keepers_[node].ended, true)) open.push_back(node);
  }
  std::ranges::stable_partition(open, [&](std::size_t node) { return keepers_[node].lost; });
  for (const std::size_t node : open) callbacks_.on_end(node);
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
