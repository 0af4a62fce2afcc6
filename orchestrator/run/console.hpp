// Standard error: lines that stay, under which a terminal also has one line of live progress.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "orchestrator/record/merge.hpp"

namespace spdlog {
class logger;
}

namespace parorch {

class Console {
 public:
  Console();
  ~Console();
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;

  void line(const std::string& text);
  /// Each text is shown once, however often it comes up.
  void notice(const std::string& text);
  void warning(const std::string& text);
  Warn warnings() {
    return [this](const std::string& text) { warning(text); };
  }

  /// Replaces the live line. Off a terminal it is a plain line, if there was none for a while.
  void progress(const std::string& text);
  void clear_progress();

 private:
  using Clock = std::chrono::steady_clock;

  std::shared_ptr<spdlog::logger> log_;
  bool terminal_;
  bool live_ = false;
  std::set<std::string> shown_;
  Clock::time_point last_line_ = Clock::now();
};

/// "45 s", "12 min", "3.5 h".
std::string format_duration(double seconds);

/// How long the remaining steps will take. The first step pays for start-up, so note the later
/// ones.
class Pace {
 public:
  void note(int step);
  /// ", 45 s left"; empty until it is known.
  [[nodiscard]] std::string time_left(int step, int steps) const;

 private:
  std::optional<std::pair<int, std::chrono::steady_clock::time_point>> first_;
};

}  // namespace parorch
