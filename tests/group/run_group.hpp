// Runs groups of real processes from inside a test.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "orchestrator/group/group.hpp"
#include "tests/support/harness.hpp"

namespace parorch::test {

/// `script` as each rank's /bin/sh program, run in `folder`, which also gets the logs.
GroupSpec shell_ranks(const TempDir& folder, int ranks, const std::string& script);

/// Likewise in Python, with `send(type, **fields)` and `receive()` on the rank's socket, and
/// `rank`.
GroupSpec python_ranks(const TempDir& folder, int ranks, const std::string& script);

/// `meanwhile` is called several times a second until the group has ended.
GroupOutcome run_group(GroupSpec spec, const std::function<void(RunningGroup&)>& meanwhile = {});

/// All at once.
std::vector<GroupOutcome> run_groups(std::vector<GroupSpec> specs);

/// The process ids that ranks have appended to a file.
std::vector<pid_t> read_pids(const std::string& path);

/// Zombies are not.
bool is_alive(pid_t pid);

bool contains(const std::string& text, const std::string& part);

/// Checks that the hint has one of the case's `hint_should_mention`, in any letter case.
void check_hint(const std::string& hint, const Json& expected);

}  // namespace parorch::test
