// One attempt at a config: `repeat` rounds of fresh groups, `copies` of them at a time. It ends
// with the first round that does not end ok. A projected task's round has, in place of copies,
// a group for each pipeline stage, one after another.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "orchestrator/record/speed.hpp"
#include "orchestrator/run/resources.hpp"
#include "orchestrator/run/task.hpp"

namespace parorch {

/// All of one group of the task but its progress. `stage` counts only in a projection.
GroupSpec group_spec(const RunTask& task, const Grant& grant,
                     const std::filesystem::path& log_dir = {}, int stage = 0);

class Trial {
 public:
  /// `on_done` is called once, from the loop, and may destroy the trial. `task` outlives it.
  Trial(boost::asio::io_context& loop, const RunTask& task, Grant grant,
        std::filesystem::path log_dir, std::function<void()> on_progress,
        std::function<void()> on_done);
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;
  ~Trial() = default;

  void start();
  void interrupt();
  void stop_after_step();

  [[nodiscard]] const Grant& grant() const { return grant_; }
  /// "step 3 of 25, 12 s left".
  [[nodiscard]] std::string progress() const;

  // Once it is done:
  [[nodiscard]] bool interrupted() const { return interrupted_; }
  /// What kept a group from starting; null if nothing did.
  [[nodiscard]] std::exception_ptr error() const { return error_; }
  [[nodiscard]] const std::vector<Round>& rounds() const { return rounds_; }
  [[nodiscard]] const std::vector<int>& survivors() const { return survivors_; }

 private:
  void start_groups();
  void start_one(const std::string& name);
  void on_group_done(GroupOutcome outcome);
  void note_progress(const std::string& phase, int step);
  [[nodiscard]] bool wants_baseline() const;

  boost::asio::io_context& loop_;
  const RunTask& task_;
  Grant grant_;
  std::filesystem::path log_dir_;
  std::function<void()> on_progress_;
  std::function<void()> on_done_;

  std::vector<std::shared_ptr<RunningGroup>> groups_;
  std::size_t running_ = 0;
  std::vector<Round> rounds_;
  std::vector<int> survivors_;
  std::exception_ptr error_;
  bool failed_ = false;
  bool stopping_ = false;
  bool interrupted_ = false;

  std::string phase_;
  int step_ = -1;
  Pace pace_;
};

}  // namespace parorch
