// Lets one rank of a larger job run by itself.
#pragma once

#include "common/program/program.hpp"

namespace parorch {

/// Replaces each communication with a local instruction that leaves finite values of a likely size
/// where the others' would arrive, and puts everything on the main stream, where each instruction
/// can be timed by itself. Instructions keep their places, and the program's memory plan holds.
void isolate(Program& program);

}  // namespace parorch
