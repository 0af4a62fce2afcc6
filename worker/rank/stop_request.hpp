// Lets a fine-tune's ranks outlast a scheduler's SIGTERM, and agree on the step to stop before.
#pragma once

#include <climits>

#include "worker/rank/link.hpp"

namespace parorch {

/// From its making on, only the keeper's SIGTERM ends the process at once.
class StopRequest {
 public:
  explicit StopRequest(Link& link);

  /// The first step that must not be launched, or INT_MAX. See protocol::kStopKey for when to ask.
  int ask();
  [[nodiscard]] bool is_due(int step) const { return step >= before_step_; }

  /// As SIGTERM would have.
  [[noreturn]] static void end_process();

 private:
  Link& link_;
  int before_step_ = INT_MAX;
};

}  // namespace parorch
