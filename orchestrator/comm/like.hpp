// The collectives that a training step issues, as tasks.
#pragma once

#include "orchestrator/comm/task.hpp"

namespace parorch::comm {

/// A task for each kind of group that the step uses, with a case for each distinct message.
std::vector<Task> tasks_like(const Resolved& run);

}  // namespace parorch::comm
