// Decides when a program that is timed from outside has made the steps asked for.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "orchestrator/classify/evidence.hpp"
#include "orchestrator/group/group.hpp"

namespace parorch {

class StepCounter {
 public:
  /// Sets the evidence's `finished` once the steps are in, unless a rank has failed by then.
  StepCounter(StepGoal goal, GroupEvidence& evidence)
      : goal_(std::move(goal)), evidence_(evidence) {}

  /// False for a step beyond those asked for.
  bool count(std::size_t rank, const protocol::Step& step);
  void note_finished(std::size_t rank) { ranks_[rank].finished = true; }

  /// The hook lets the last step's logging and saving end first, for a while.
  bool may_end();

  [[nodiscard]] bool saw_no_step() const { return ranks_.empty(); }
  /// For the record of a group that ended ok, if it has fewer steps than were asked for.
  [[nodiscard]] std::optional<std::string> note() const;

 private:
  struct Count {
    int seen = 0;
    int timed = 0;
    double timed_ms = 0;
    bool finished = false;
  };

  [[nodiscard]] bool is_full(const Count& count) const;
  void check_steps();

  StepGoal goal_;
  GroupEvidence& evidence_;
  std::map<std::size_t, Count> ranks_;  ///< Those that have made a step.
  double last_step_s_ = 0;
  double last_step_ms_ = 0;
};

}  // namespace parorch
