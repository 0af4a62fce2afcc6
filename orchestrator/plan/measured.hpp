// Real runs from a user's results, or from JSON lines.
#pragma once

#include "common/plan/measurement.hpp"
#include "orchestrator/plan/job.hpp"
#include "orchestrator/record/merge.hpp"
#include "orchestrator/record/training_record.hpp"

namespace parorch {

/// Of a layout of the job, from its record.
Measurement measurement_of(const Config& layout, const ModelSpec& model,
                           const TrainingRecord& record);

/// From files and results folders. A line's keys are laid over the job's. What says nothing of the
/// job's stack is left out, with a warning. Throws InputError.
std::vector<Measurement> read_measurements(const std::vector<std::string>& paths,
                                           const PlannedJob& job, const Warn& warn);

}  // namespace parorch
