// Reads a program's steps from its output, by the user's regular expression.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "orchestrator/classify/output_reader.hpp"

namespace parorch {

class RankMessages;

/// Throws InputError if it is no expression, or has a named group that means nothing.
void check_step_pattern(const std::string& pattern);

class StepReader {
 public:
  explicit StepReader(const std::string& pattern);

  /// Hands `messages` a step for each line that matches. Throws InputError if a group holds no
  /// number, or matching takes too long.
  void feed(std::size_t rank, OutputStream stream, std::string_view bytes, double now_s,
            RankMessages& messages);

  /// For the record, if the times cannot be trusted.
  [[nodiscard]] std::optional<std::string> note() const;

 private:
  struct Expression;
  struct Rank {
    std::array<LineSplitter, 2> lines;
    int steps = 0;
    double last_s = 0;
    double peak_bytes = 0;
    std::optional<int> counter;  ///< The first whole number in the last match,
    bool counts = false;         ///< and whether it last rose by one.

    /// A progress bar draws a step again, and several ranks may print it to one stream.
    bool repeats(const std::string& text);
  };

  void read(std::size_t number, std::string_view line, double now_s, RankMessages& messages);

  std::shared_ptr<const Expression> expression_;
  std::map<std::size_t, Rank> ranks_;
  bool came_together_ = false;
};

}  // namespace parorch
