#include "orchestrator/run/console.hpp"

#include <fmt/format.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "common/base/terminal.hpp"
#include "orchestrator/host/environment.hpp"

namespace parorch {

Console::Console()
    : log_(std::make_shared<spdlog::logger>("parorch",
                                            std::make_shared<spdlog::sinks::stderr_sink_mt>())),
      terminal_(isatty(STDERR_FILENO) != 0 && variable("TERM") != "dumb") {
  // A batch job's log is read afterwards, when it matters at what time things happened.
  log_->set_pattern(!terminal_ && in_slurm_allocation() ? "%Y-%m-%d %T %v" : "%v");
}

Console::~Console() { clear_progress(); }

void Console::line(const std::string& text) {
  clear_progress();
  log_->log(spdlog::level::info, spdlog::string_view_t(text));
  last_line_ = Clock::now();
}

void Console::notice(const std::string& text) {
  if (shown_.insert(text).second) line("note: " + text);
}

void Console::warning(const std::string& text) {
  if (shown_.insert(text).second) line("warning: " + text);
}

void Console::progress(const std::string& text) {
  using namespace std::chrono_literals;
  const auto quiet = Clock::now() - last_line_;
  if (!terminal_) {
    if (quiet > 10s) line(text);
    return;
  }
  if (live_ && quiet < 50ms) return;
  winsize window{};
  ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
  const std::string fitted = window.ws_col > 1 ? shortened(text, window.ws_col - 1) : text;
  std::fputs(("\r" + fitted + "\033[K").c_str(), stderr);
  live_ = true;
  last_line_ = Clock::now();
}

void Console::clear_progress() {
  if (std::exchange(live_, false)) std::fputs("\r\033[K", stderr);
}

std::string format_duration(double seconds) {
  if (seconds < 100) return fmt::format("{:.0f} s", seconds);
  if (seconds < 6000) return fmt::format("{:.0f} min", seconds / 60);
  return fmt::format("{:.1f} h", seconds / 3600);
}

void Pace::note(int step) {
  if (!first_) first_ = {step, std::chrono::steady_clock::now()};
}

std::string Pace::time_left(int step, int steps) const {
  if (!first_ || step <= first_->first) return "";
  const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - first_->second;
  return ", " + format_duration(spent.count() / (step - first_->first) * (steps - step)) + " left";
}

}  // namespace parorch
