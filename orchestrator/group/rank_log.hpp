// A rank's two output streams in one file of bounded size: its head and its tail.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace parorch {

/// A log that cannot be written is no reason to end a run, so failures to write are ignored.
class RankLog {
 public:
  static constexpr std::size_t kHeadBytes = std::size_t{1} << 20U;
  static constexpr std::size_t kTailBytes = std::size_t{1} << 20U;

  /// Empties the file.
  explicit RankLog(std::filesystem::path path);

  void append(std::string_view bytes);
  /// Brings the file up to date. It is open only meanwhile, since ranks may outnumber descriptors.
  void flush();
  /// From then on each flush writes the whole tail again.
  [[nodiscard]] bool overflows() const { return total_bytes_ > kHeadBytes + kTailBytes; }

 private:
  std::filesystem::path path_;
  std::uint64_t total_bytes_ = 0;
  std::uint64_t flushed_bytes_ = 0;
  std::string unwritten_head_;
  std::string tail_;  ///< Once full, a ring whose oldest byte is at `oldest_`.
  std::size_t oldest_ = 0;
};

}  // namespace parorch
