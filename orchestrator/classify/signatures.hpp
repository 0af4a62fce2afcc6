// The lines that libraries print as they fail, and what each proves. To teach parorch a new one,
// add a row to the table in signatures.cpp and a case to tests/data/failures.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace parorch {

enum class Clue : std::uint8_t {
  harmless,      ///< Looks like a failure, and is none.
  device_fault,  ///< Poisons the CUDA context, so every later error on that rank follows from it.
  oom,
  oom_retried,  ///< Its words say that the program goes on, so it counts only as the last line.
  oom_killer,  ///< Some process of the job was killed for memory, maybe not the one that prints it.
  diverged,
  exception,    ///< A failure of the program's own.
  vague_crash,  ///< Likewise, but it may only repeat or follow another.
  comm_own,     ///< The collective library failed for a reason that lies with this rank.
  comm_link,    ///< It failed between two ranks, which the death of the other would also cause.
  comm_vague,   ///< Its wrapper around some other error.
  hung,         ///< Its own monitor found it stuck.
  peer_lost,    ///< A victim: another rank went away.
  waited,       ///< A victim: another rank never came.
  alerted,      ///< Told that another rank gave up waiting, as the one that never came is too.
  time_limit,   ///< The scheduler ended the job.
  cancelled,
};

struct Signature {
  Clue clue;
  /// Alternatives, separated by '|', in lower case. '*' is any text, '#' a digit, and a leading '^'
  /// the start of the line after any "[rank3]: ". Without '^', three plain characters come first.
  std::string_view patterns;
  std::string_view hint;
  bool blames_rank = true;  ///< False if the rank that prints it is no more at fault than another.
};

/// The first row that matches a line wins.
std::span<const Signature> signatures();

/// Null if none matches. Its cost does not grow with the table.
const Signature* match_signature(std::string_view lower_case_line);

}  // namespace parorch
