// What a task has of this machine, and what its record says of that.
#pragma once

#include "orchestrator/run/resources.hpp"
#include "orchestrator/run/task.hpp"

namespace parorch {

bool on_gpu(const RunTask& task);

Resources node_resources(Host& host, bool with_gpus, int jobs);

/// The record's `timing`.
const char* timing_of(Host& host, const RunTask& task);

/// Says why the timing is shared, if it is.
void notice_sharing(Session& session, const RunTask& task, const Grant& grant);

/// The record's `machine`.
Json machine_of(Host& host, const RunTask& task, const Grant& grant);

/// Whether the task's ranks share a GPU or outnumber the cores.
bool is_shared(Host& host, const RunTask& task);

/// The same for a task that has the node to itself.
Json whole_machine(Host& host, const RunTask& task);

}  // namespace parorch
