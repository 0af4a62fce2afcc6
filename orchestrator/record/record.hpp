// Writes a config's record. docs/results.md describes each field; none is ever renamed or removed.
#pragma once

#include <string>
#include <vector>

#include "common/config/resolve.hpp"
#include "orchestrator/record/speed.hpp"

namespace parorch {

struct RecordField {
  const char* name;
  const char* type;  ///< JSON Schema's, of a value that is not null.
};

/// The top-level fields of a training record, in order.
const std::vector<RecordField>& record_fields();

/// The record before the config runs: every field, with null for what only the run can tell.
/// `machine` is Host::machine() with the devices that the config gets.
Json blank_record(const Resolved& run, const Json& machine, const Json& timing);

/// Fills in what happened. The first group that did not end ok gives the status.
///
/// A figure that ranks report and that has no field here goes into `figures`, as an array by rank.
void complete_record(Json& record, const Resolved& run, const std::vector<Round>& rounds);

/// For a config that cannot exist, or cannot be started here.
Json invalid_record(const Resolved& run, const std::string& reason);

/// Sets `status`, `error` and `failure`.
void add_verdict(Json& record, const GroupOutcome& group);

/// Adds to a record's `machine` what only the ranks know.
void add_machine(Json& machine, const GroupOutcome& group);

/// A record's `inputs`: it changes with the model's settings and with the files that a run reads.
/// Null for a preset on random tokens, of which the id says everything.
Json inputs_fingerprint(const Resolved& run);

/// UTC to the microsecond, as in a record's `started`.
std::string timestamp();

}  // namespace parorch
