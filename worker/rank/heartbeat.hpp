// Tells the orchestrator where the rank is, from a thread of its own, so that a rank that has
// stopped can still say where.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#include "worker/backend/backend.hpp"
#include "worker/rank/link.hpp"

namespace parorch {

class Heartbeat {
 public:
  explicit Heartbeat(Link& link);

  /// From now on the back end's position is part of each beat. Both must outlive this.
  void watch(const Backend& backend, const Program& program);

  /// Sent at once, so that a rank that then dies is known to have got this far.
  void enter(const std::string& phase, int step = -1);

  /// For work that the back end does not count.
  void tick();

  /// What the rank is waiting for others in, outside the step; empty when it goes on.
  void wait_in(const std::string& where);

  /// Fails the rank with `error` if it stays in this phase for `limit` without a tick.
  void set_deadline(std::chrono::seconds limit, protocol::Error error);

 private:
  using Clock = std::chrono::steady_clock;
  struct Deadline {
    std::chrono::seconds limit;
    protocol::Error error;
  };

  void beat();

  Link& link_;
  std::mutex mutex_;
  std::condition_variable_any stopped_;
  const Backend* backend_ = nullptr;
  const Program* program_ = nullptr;
  protocol::Progress own_;
  std::int64_t last_ticks_ = 0;
  Clock::time_point last_moved_;
  std::optional<Deadline> deadline_;
  std::jthread thread_;
};

}  // namespace parorch
