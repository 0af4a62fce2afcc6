// Counts the kernel's out-of-memory kills, which leave no word in the victim's output.
#pragma once

#include <cstdint>
#include <filesystem>

namespace parorch {

/// Reads this process's memory cgroup, v1 or v2; where it has none, the whole machine's count.
class OomKills {
 public:
  /// `root` stands for "/".
  explicit OomKills(const std::filesystem::path& root = "/");

  [[nodiscard]] std::int64_t since_start() const;

 private:
  std::filesystem::path counter_;
  std::int64_t at_start_ = 0;
};

}  // namespace parorch
