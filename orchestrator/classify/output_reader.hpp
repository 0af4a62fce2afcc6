// Reads one rank's two output streams as they come, in bounded memory, and keeps what would explain
// its failure. An error that the rank went on from is forgotten.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "orchestrator/classify/lines.hpp"
#include "orchestrator/classify/signatures.hpp"

namespace parorch {

enum class OutputStream : std::uint8_t { out, err };

/// What the lines after an error show.
enum class Sequel : std::uint8_t { nothing, went_on, dying };

struct Finding {
  Clue clue = Clue::exception;
  const Signature* signature = nullptr;  ///< Null for an exception that the table does not know.
  std::string line;
  double at_s = 0;
  OutputStream stream = OutputStream::err;
  int traceback = 0;  ///< How many unrelated Python tracebacks had begun by then.
  bool ends_traceback = false;
  Sequel sequel = Sequel::nothing;
};

class OutputReader {
 public:
  void feed(OutputStream stream, std::string_view bytes, double now_s);
  /// Reads the lines that have no end yet.
  void flush();
  /// The rank has finished a step, so it survived what it printed before then.
  void survived(double until_s);

  [[nodiscard]] const std::vector<Finding>& findings() const { return findings_; }
  /// The finding that the others follow from, if any.
  [[nodiscard]] const Finding* root_finding() const;
  [[nodiscard]] const Finding* first(Clue clue) const;
  /// The line on which the loss stopped being finite, unless it recovered.
  [[nodiscard]] const std::optional<Finding>& bad_loss() const { return bad_loss_; }
  /// Whether an exception has reached the top of the program, which may yet hang on its way out.
  [[nodiscard]] bool uncaught() const { return uncaught_ && !findings_.empty(); }
  /// Of standard error, or else of standard output.
  [[nodiscard]] std::vector<std::string> last_lines() const;
  /// In a launcher's output: the first rank of its node that it saw fail.
  [[nodiscard]] std::optional<int> failed_local_rank() const { return failed_local_rank_; }
  [[nodiscard]] double last_output_s() const { return now_s_; }

 private:
  struct StreamState {
    LineSplitter splitter;
    std::array<std::string, 3> recent;  ///< Newest last.
    bool in_traceback = false;
    bool chained = false;  ///< The next traceback continues the last one.
    bool ignored = false;  ///< Python says of this traceback that it ignored the exception.
    int refinable_lines = 0;
  };

  void read_line(OutputStream stream, std::string_view line);
  bool follow_traceback(StreamState& state, std::string_view line, bool from_excepthook);
  void note_loss(OutputStream stream, std::string_view line, LossReading loss);
  void note_sequel(OutputStream stream, std::string_view lower);
  void add(Finding finding);

  std::array<StreamState, 2> streams_;
  std::vector<Finding> findings_;
  std::optional<Finding> bad_loss_;
  std::optional<int> failed_local_rank_;
  std::string lower_;
  double now_s_ = 0;
  int tracebacks_ = 0;
  bool uncaught_ = false;
};

}  // namespace parorch
