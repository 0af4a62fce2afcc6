// The lines in which launchers, Slurm, shells and the kernel say who a process is and how it ended.
// To teach parorch another, add a row to the table in launcher_lines.cpp.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "orchestrator/diagnose/job_log.hpp"

namespace parorch::diagnose {

enum class LineKind : std::uint8_t {
  noise,
  mention,       ///< Of the process that it names, or else of one on its node.
  spawned,       ///< Likewise, by the launcher whose rank it is.
  stopped,       ///< The launcher ends that rank.
  node_ranks,    ///< Which ranks the node has.
  summary_part,  ///< One line of several about a failed rank.
  summary_end,
  quoted_traceback,    ///< The lines that follow are those of the process that it names.
  indented_traceback,  ///< Likewise for the rank of the summary.
  on_behalf,           ///< The line itself is about that process.
  own_end,             ///< The process that prints it is dying.
  scheduler,
  communicator,
  address,
  world_size,
  started,
  finished,
};

struct LauncherLine {
  LineKind kind = LineKind::noise;
  bool from_launcher = false;  ///< Of a program that starts several ranks.
  Identity who;
  std::vector<int> tasks;
  std::optional<RankExit> exit;
  int size = 0;
  int nodes = 0;
  int node_rank = 0;
};

/// Nothing for any other line.
std::optional<LauncherLine> read_launcher_line(std::string_view line);

}  // namespace parorch::diagnose
