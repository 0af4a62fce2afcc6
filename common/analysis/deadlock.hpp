// Proves, with no process started, that the ranks of a layout agree on their communication.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "common/program/program.hpp"

namespace parorch {

/// Plays every rank's step, with each collective a barrier of its group and each send waiting for
/// its receive. That is the strictest way to run them: if it ends, one order of all communication
/// suits every rank, and overlapping streams cannot deadlock either.
///
/// `programs` is every rank's, in order. Returns what is wrong, for a person, or nothing.
std::optional<std::string> find_deadlock(std::span<const Program> programs);

}  // namespace parorch
