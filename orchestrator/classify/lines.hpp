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

 private:
  void emit(std::string_view line, const Sink& sink);

  std::string partial_;
  std::string plain_;
};

enum class LossReading : std::uint8_t { none, finite, not_finite };

/// The training loss that a log line shows, as in "loss 3.21", "'loss': nan" or "lm loss: inf".
LossReading read_loss(std::string_view lower_case_line);

}  // namespace parorch
