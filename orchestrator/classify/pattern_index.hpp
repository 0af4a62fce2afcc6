// Finds which of many patterns a line has. Logs run to gigabytes, so a line is not tried against
// every pattern: each position looks up the few that begin with its next three characters.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace parorch {

class PatternIndex {
 public:
  /// Each row has `patterns`: alternatives, separated by '|'. '*' is any text, '#' a digit, and a
  /// leading '^' the start of the line. Without '^', three plain characters come first.
  template <class Rows>
  explicit PatternIndex(const Rows& rows) {
    std::size_t number = 0;
    for (const auto& row : rows) add(row.patterns, number++);
  }

  /// The first row that matches.
  [[nodiscard]] std::optional<std::size_t> match(std::string_view line) const;

 private:
  static constexpr std::size_t kSlots = 16384;

  struct Pattern {
    std::uint64_t start;  ///< Up to eight of its first plain characters, which `mask` covers.
    std::uint64_t mask;
    std::string_view text;
    std::size_t row;
  };

  static std::size_t slot(const char* three);
  void add(std::string_view patterns, std::size_t row);

  std::array<std::vector<Pattern>, 256> anchored_;  ///< By their first character.
  std::array<bool, kSlots> used_{};                 ///< Small enough to stay in the cache.
  std::vector<std::vector<Pattern>> slots_{kSlots};
};

}  // namespace parorch
