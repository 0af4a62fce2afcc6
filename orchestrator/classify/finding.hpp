// A line of output that would explain a failure, and what can be read from it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "orchestrator/classify/signatures.hpp"

namespace parorch {

enum class OutputStream : std::uint8_t { out, err };

/// What the lines after an error show.
enum class AfterError : std::uint8_t { nothing, continued, dying };

/// Where a line of a saved log stands. A running rank's lines have none.
struct LineOrigin {
  std::string_view file;
  std::int64_t number = 0;

  /// "slurm-7.out:42: TEXT", or the text alone.
  [[nodiscard]] std::string cite(const std::string& text) const;
};

/// The collective that a watchdog's timeout names.
struct TimedOutCollective {
  std::int64_t sequence = 0;
  std::string call;  ///< "ALLREDUCE of 1024 elements": what all ranks of its group must agree on.
};

/// The figures and names in a message, which its quoted part may be too short to hold.
struct LineDetails {
  std::optional<int> named_rank;  ///< The rank that it says differs, or never came.
  std::string peer;               ///< The host at the far end of its link, or the one that failed.
  std::optional<TimedOutCollective> collective;
  std::optional<bool> in_collective;  ///< Whether the rank had enqueued more than it had completed.
  bool huge_allocation = false;       ///< Larger than a GPU.
};

LineDetails read_details(std::string_view lower_case_line);

/// "node7" of "node7.example.org". An address stays whole.
std::string short_host_name(std::string_view host);

struct Finding {
  Clue clue = Clue::exception;
  const Signature* signature = nullptr;  ///< Null for an exception that the table does not know.
  std::string line;
  double at_s = 0;
  OutputStream stream = OutputStream::err;
  int traceback = 0;  ///< How many unrelated Python tracebacks had begun by then.
  bool ends_traceback = false;
  AfterError after_error = AfterError::nothing;
  LineOrigin origin;
  LineDetails details;
  std::string user_frame;  ///< Its traceback's innermost line in the user's own code, if any.

  [[nodiscard]] std::string cited() const { return origin.cite(line); }
};

}  // namespace parorch
