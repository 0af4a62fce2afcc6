#include "orchestrator/fetch/progress_bar.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/text.hpp"

namespace parorch {

void ProgressBar::advance(std::int64_t held_bytes, std::int64_t new_bytes) {
  using namespace std::chrono_literals;
  constexpr int kCells = 24;
  received_bytes_ += new_bytes;
  const Clock::time_point now = Clock::now();
  if (now - shown_ < 100ms) return;
  shown_ = now;
  const std::int64_t done = finished_bytes_ + held_bytes;
  const std::int64_t total = std::max({total_bytes_, done, std::int64_t{1}});
  const double share = static_cast<double>(done) / static_cast<double>(total);
  const double spent_s = std::max(std::chrono::duration<double>(now - start_).count(), 1e-3);
  const double rate = static_cast<double>(std::max<std::int64_t>(received_bytes_, 1)) / spent_s;
  std::string text = fmt::format("[{:<{}}] {:3.0f}%  {} of {}",
                                 std::string(static_cast<std::size_t>(share * kCells), '#'), kCells,
                                 100 * share, format_bytes(done), format_bytes(total));
  if (spent_s >= 1) {
    const auto left_s = std::llround(static_cast<double>(total - done) / rate);
    text += fmt::format(", {}/s, {}:{:02} left", format_bytes(std::llround(rate)), left_s / 60,
                        left_s % 60);
  }
  show_(text);
}

}  // namespace parorch
