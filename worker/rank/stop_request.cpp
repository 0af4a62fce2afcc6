#include "worker/rank/stop_request.hpp"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <ctime>

namespace parorch {
namespace {

/// When the first SIGTERM came, or 0. A signal's handler has no other place for it.
std::atomic<std::time_t>& signalled_at() {
  static constinit std::atomic<std::time_t> time = 0;
  return time;
}

void on_sigterm(int /*number*/, siginfo_t* info, void* /*context*/) {
  if (info->si_pid == getppid()) StopRequest::end_process();
  if (signalled_at() == 0) signalled_at() = std::time(nullptr);
}

}  // namespace

StopRequest::StopRequest(Link& link) : link_(link) {
  struct sigaction action {};
  action.sa_sigaction = on_sigterm;
  action.sa_flags = SA_SIGINFO | SA_RESTART | SA_NODEFER;
  sigaction(SIGTERM, &action, nullptr);
}

int StopRequest::ask() {
  constexpr int kPatienceS = 2;
  if (before_step_ != INT_MAX) return before_step_;
  if (const Json step = link_.get(protocol::kStopKey); !step.is_null()) return before_step_ = step;
  // The signal was for this rank alone.
  if (signalled_at() != 0 && std::time(nullptr) > signalled_at() + kPatienceS) end_process();
  return before_step_;
}

void StopRequest::end_process() {
  std::signal(SIGTERM, SIG_DFL);
  std::raise(SIGTERM);
  _exit(128 + SIGTERM);
}

}  // namespace parorch
