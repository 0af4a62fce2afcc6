// --project: one rank of each stage runs on one device, and the communication is modelled:
// on a GPU by the stand-in for NCCL, on the CPU by the simulator.
#pragma once

#include "orchestrator/record/speed.hpp"
#include "orchestrator/run/task.hpp"

namespace parorch {

/// The task needs its hardware profile. Throws InputError.
void make_projected(RunTask& task);

/// Each round of a projected task has one group for each stage that ran. This makes it one outcome
/// of the whole job, and sets the record's `projection`.
std::vector<Round> project_rounds(TrainingRecord& record, const RunTask& task,
                                  std::vector<Round> rounds);

}  // namespace parorch
