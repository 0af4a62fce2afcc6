// Training records to and from JSON. A record that is read and written again is the same, byte for
// byte, whatever it lacks, adds or has of the wrong type.
#pragma once

#include "orchestrator/record/fields.hpp"
#include "orchestrator/record/training_record.hpp"

namespace parorch {

TrainingRecord training_record(Json json);
TrainingRecords training_records(Records records);

Json record_json(const TrainingRecord& record);
Records records_json(const TrainingRecords& records);

/// For a collective's record, whose `failure` has the same shape.
Json failure_json(const Field<recorded::Failure>& failure);

struct RecordField {
  const char* name;
  const char* type;  ///< JSON Schema's, of a value that is not null.
};

/// The top-level fields of a training record, in order.
std::vector<RecordField> record_fields();

}  // namespace parorch
