// What one rank's evidence says about that rank alone.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "orchestrator/classify/evidence.hpp"

namespace parorch {

/// How far a rank's failure explains the group's, the most telling first.
enum class Weight : std::uint8_t {
  proven,       ///< No other rank's failure could bring it about.
  likely,       ///< A fatal signal or an exception.
  unexplained,  ///< Only an exit code.
  connection,   ///< A failure of communication that does not say whose fault it is.
  peer_lost,
  waited,
};

struct RankOutcome {
  int rank = 0;
  Weight weight = Weight::proven;
  Status status = Status::crash;
  double at_s = 0;
  std::string summary;  ///< To follow "rank 3" or "every rank": ": KeyError: 'x'", " got SIGKILL".
  std::string hint;
  std::string kind;      ///< Equal on ranks that failed in the same way.
  bool spreads = false;  ///< One rank failing so can make the others fail alike.
  bool blames_rank = true;
  std::vector<std::string> lines;
  Clue clue = Clue::harmless;  ///< Of the line that it rests on, if it rests on one.

  [[nodiscard]] bool victim() const { return weight >= Weight::peer_lost; }
};

/// Nothing if the rank shows no sign of failure.
std::optional<RankOutcome> outcome_of(const GroupEvidence& group, int rank);

/// The first line of this kind that any rank or launcher printed.
const Finding* find_anywhere(const GroupEvidence& group, Clue clue);

/// The signal that ended the rank, also if a shell around it turned that into an exit code; or 0.
int fatal_signal(const RankExit& exit);

/// "rank 3", "ranks 0-2, 5".
std::string name_ranks(const std::vector<int>& ascending);
/// Likewise, but with the names of those that have one.
std::string name_ranks(const GroupEvidence& group, const std::vector<int>& ascending);

/// The rank's name and then `text`, which starts with ": " or a space.
std::string said_of(const GroupEvidence& group, int rank, const std::string& text);

/// For a group that ended ok: a note on the ranks whose last word was a lack of memory.
std::optional<std::string> swallowed_oom(const GroupEvidence& group);

}  // namespace parorch
