// Fills in a config's record from how its groups ended.
#pragma once

#include <string>
#include <vector>

#include "common/config/resolve.hpp"
#include "orchestrator/record/speed.hpp"

namespace parorch {

/// The record before the config runs: every field, with null for what only the run can tell.
/// `machine` is Host::machine() with the devices that the config gets.
TrainingRecord blank_record(const Resolved& run, const Json& machine,
                            const std::optional<std::string>& timing);

/// Fills in what happened. The first group that did not end ok gives the status.
///
/// A figure that ranks report and that has no field here goes into `figures`, as an array by rank.
void complete_record(TrainingRecord& record, const Resolved& run, const std::vector<Round>& rounds);

/// For a config that cannot exist, or cannot be started here.
TrainingRecord invalid_record(const Resolved& run, const std::string& reason);

/// A record's `failure`.
Field<recorded::Failure> failure_of(const GroupOutcome& group);

/// Adds to a record's `machine` what only the ranks know.
void add_machine(Json& machine, const GroupOutcome& group);

/// A record's `inputs`: it changes with the model's settings and with the files that a run reads.
/// Null for a preset on random tokens, of which the id says everything.
Json inputs_fingerprint(const Resolved& run);

/// UTC to the microsecond, as in a record's `started`.
std::string timestamp();

}  // namespace parorch
