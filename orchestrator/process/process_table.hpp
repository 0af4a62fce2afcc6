// What /proc tells of this machine's processes.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

namespace parorch {

struct ProcessState {
  pid_t parent = 0;
  bool frozen = false;  ///< By SIGSTOP or a debugger.
  bool dying = false;   ///< Dumping core or releasing its memory, which can take seconds.
};

std::optional<ProcessState> process_state(pid_t pid);

/// Children, their children and so on, zombies included.
std::vector<pid_t> descendants_of(pid_t ancestor);

/// The processes that were started with `entry`, "NAME=value", in their environment.
std::vector<pid_t> processes_with(const std::string& entry);

}  // namespace parorch
