// The live line of a download of several files.
#pragma once

#include <chrono>

#include "orchestrator/fetch/hub_client.hpp"

namespace parorch {

class ProgressBar {
 public:
  ProgressBar(std::int64_t total_bytes, Say show)
      : total_bytes_(total_bytes), show_(std::move(show)) {}

  /// The current file has `held_bytes`, of which `new_bytes` have just come.
  void advance(std::int64_t held_bytes, std::int64_t new_bytes);
  /// Says what the current file is waiting for.
  void pause(const std::string& reason) const { show_(reason); }
  void finish_file(std::int64_t bytes) { finished_bytes_ += bytes; }

 private:
  using Clock = std::chrono::steady_clock;

  std::int64_t total_bytes_;
  Say show_;
  std::int64_t finished_bytes_ = 0;
  std::int64_t received_bytes_ = 0;
  Clock::time_point start_ = Clock::now();
  Clock::time_point shown_;
};

}  // namespace parorch
