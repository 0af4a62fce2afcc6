// Turns what a program wrote for a terminal into lines that can be read and quoted.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace parorch {

/// Splits at newlines and carriage returns, and drops colour codes. An endless line comes in
/// overlapping parts, so that no message is lost across a cut.
class LineSplitter {
 public:
  using Sink = std::function<void(std::string_view)>;

  void feed(std::string_view bytes, const Sink& sink);
  /// Gives up the line that has no end yet.
  void flush(const Sink& sink);
  /// Of the line that the sink has, as editors count: a carriage return starts none.
  [[nodiscard]] std::int64_t line_number() const { return line_number_; }

 private:
  void emit(std::string_view line, const Sink& sink);

  std::string partial_;
  std::string plain_;
  std::int64_t line_number_ = 1;
};

/// The length of a tqdm bar at the start of the line. An error is printed right after it.
std::size_t progress_bar_length(std::string_view line);

}  // namespace parorch
