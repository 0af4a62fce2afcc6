#include "orchestrator/group/rank_log.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>

namespace parorch {

RankLog::RankLog(std::filesystem::path path) : path_(std::move(path)) {
  const std::ofstream emptied(path_);
}

void RankLog::append(std::string_view bytes) {
  const auto take = [&](std::uint64_t room) {
    const std::string_view part = bytes.substr(0, room);
    bytes.remove_prefix(part.size());
    total_bytes_ += part.size();
    return part;
  };
  if (total_bytes_ < kHeadBytes) unwritten_head_.append(take(kHeadBytes - total_bytes_));
  tail_.append(take(kTailBytes - tail_.size()));
  while (!bytes.empty()) {
    const std::string_view part = take(kTailBytes - oldest_);
    part.copy(tail_.data() + oldest_, part.size());
    oldest_ = (oldest_ + part.size()) % kTailBytes;
  }
}

void RankLog::flush() {
  if (flushed_bytes_ == total_bytes_) return;
  std::fstream file(path_, std::ios::in | std::ios::out | std::ios::binary);
  const std::uint64_t start =
      overflows() ? std::min<std::uint64_t>(flushed_bytes_, kHeadBytes) : flushed_bytes_;
  file.seekp(static_cast<std::streamoff>(start));
  file << unwritten_head_;
  const std::string_view tail = tail_;
  if (overflows()) {
    // The notice never gets shorter, so each version of the tail covers the one before.
    file << fmt::format("\n[parorch left out {} bytes here]\n",
                        total_bytes_ - kHeadBytes - kTailBytes)
         << tail.substr(oldest_) << tail.substr(0, oldest_);
  } else {
    file << tail.substr(std::max<std::uint64_t>(start, kHeadBytes) - kHeadBytes);
  }
  unwritten_head_ = std::string();
  flushed_bytes_ = total_bytes_;
}

}  // namespace parorch
