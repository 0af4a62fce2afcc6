// Reads one rank's two output streams as they come, in bounded memory, and keeps what would explain
// its failure. An error that the rank went on from is forgotten.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "orchestrator/classify/lines.hpp"
#include "orchestrator/classify/loss_watch.hpp"

namespace parorch {

class OutputReader {
 public:
  void feed(OutputStream stream, std::string_view bytes, double now_s);
  /// Reads the lines that have no end yet.
  void flush();
  /// The rank has finished a step, so it survived what it printed before then.
  void survived(double until_s);

  /// One line of a saved log, in which the streams and the ranks are mixed. True if it shows a
  /// step; the caller decides what that makes the ranks forget.
  bool read_saved(std::string_view line, double now_s, LineOrigin origin);
  /// Drops the findings above that line of the saved log.
  void forget_above(std::int64_t line_number);
  /// Adds what was read apart, and has turned out to be the same rank's.
  void merge(const OutputReader& other);
  /// For lines that several ranks printed without their names: a reader for each one's error.
  [[nodiscard]] std::vector<OutputReader> split() const;

  [[nodiscard]] const std::vector<Finding>& findings() const { return findings_; }
  /// The finding that the others follow from, if any.
  [[nodiscard]] const Finding* root_finding() const;
  [[nodiscard]] const Finding* first(Clue clue) const;
  [[nodiscard]] const LossWatch& losses() const { return losses_; }
  /// Whether an exception has reached the top of the program, which may yet hang on its way out.
  [[nodiscard]] bool uncaught() const { return uncaught_ && !findings_.empty(); }
  /// Of standard error, or else of standard output.
  [[nodiscard]] std::vector<std::string> last_lines() const;
  /// In a launcher's output: the first rank of its node that it saw fail.
  [[nodiscard]] std::optional<int> failed_local_rank() const { return failed_local_rank_; }
  [[nodiscard]] double last_output_s() const { return now_s_; }

 private:
  struct RecentLine {
    std::string text;
    LineOrigin origin;
  };
  struct StreamState {
    LineSplitter splitter;
    std::array<RecentLine, 3> recent;  ///< Newest last.
    bool in_traceback = false;
    std::string user_frame;  ///< Of that traceback so far.
    bool chained = false;    ///< The next traceback continues the last one.
    bool ignored = false;    ///< Python says of this traceback that it ignored the exception.
    int refinable_lines = 0;
  };

  /// True if it shows a step.
  bool read_line(OutputStream stream, std::string_view line);
  bool follow_traceback(StreamState& state, std::string_view line, bool from_excepthook);
  void note_sequel(OutputStream stream, std::string_view lower);
  void add(Finding finding);

  std::array<StreamState, 2> streams_;
  std::vector<Finding> findings_;
  LossWatch losses_;
  std::optional<int> failed_local_rank_;
  std::string lower_;
  LineOrigin origin_;
  double now_s_ = 0;
  int tracebacks_ = 0;
  bool uncaught_ = false;
};

}  // namespace parorch
