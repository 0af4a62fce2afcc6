// The lines that libraries print as they fail, and what each proves. To teach parorch a new one,
// add a row to the table in signatures.cpp and a case to tests/data/failures.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>

namespace parorch {

enum class Clue : std::uint8_t {
  harmless,        ///< Looks like a failure, and is none.
  hardware_fault,  ///< A GPU has failed, which also faults the kernels of its peers.
  device_fault,    ///< Poisons the CUDA context, so every later error on that rank follows from it.
  oom,
  oom_retried,  ///< Its words say that the program goes on, so it counts only as the last line.
  oom_killer,  ///< Some process of the job was killed for memory, maybe not the one that prints it.
  diverged,
  exception,     ///< A failure of the program's own.
  vague_crash,   ///< Likewise, but it may only repeat or follow another.
  comm_own,      ///< The collective library failed for a reason that lies with this rank.
  mismatch,      ///< The ranks called different collectives.
  link_down,     ///< This rank's own network port failed.
  link_changed,  ///< Its port was reconfigured, which matters only if a link then fails.
  comm_link,     ///< It failed between two ranks, which the death of the other would also cause.
  comm_vague,    ///< Its wrapper around some other error.
  hung,          ///< Its own monitor found it stuck.
  peer_lost,     ///< A victim: another rank went away.
  waited,        ///< A victim: another rank never came.
  alerted,       ///< Told that another rank gave up waiting, as the one that never came is too.
  time_limit,    ///< The scheduler ended the job.
  taken_away,    ///< It took the nodes, or lost one.
  cancelled,     ///< It ended the job on request, as srun asks when a task has failed.
};

inline bool is_one_of(Clue clue, std::initializer_list<Clue> clues) {
  return std::ranges::find(clues, clue) != clues.end();
}

inline constexpr std::string_view kMismatchHint =
    "the ranks disagree, which is the program's fault and not the fabric's: each must make the "
    "same "
    "collective calls, in the same order and sizes. Look for a code path that depends on the rank "
    "or "
    "its data, uneven batches or unused parameters; TORCH_DISTRIBUTED_DEBUG=DETAIL shows the call";

struct Signature {
  Clue clue;
  /// As PatternIndex takes them, in lower case. A line starts after any "[rank3]: ".
  std::string_view patterns;
  std::string_view hint;
  bool blames_rank = true;  ///< False if the rank that prints it is no more at fault than another.
};

/// The first row that matches a line wins.
std::span<const Signature> signatures();

/// Null if none matches. Its cost does not grow with the table.
const Signature* match_signature(std::string_view lower_case_line);

}  // namespace parorch
