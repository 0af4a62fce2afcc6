// What parorch loads into the processes of a group: the Python hook of worker/python, and the
// stand-in for NCCL.
#pragma once

#include "orchestrator/group/group.hpp"
#include "orchestrator/run/resources.hpp"
#include "orchestrator/run/task.hpp"

namespace parorch {

/// Adds what measuring, an own launcher and projecting need. A projected task's group stands for
/// pipeline stage `stage`. Throws InputError.
void add_hooks(GroupSpec& spec, const RunTask& task, const Grant& grant, int stage);

}  // namespace parorch
