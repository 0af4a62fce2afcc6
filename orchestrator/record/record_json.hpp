// Records to and from JSON. A record that is read and written again is the same, byte for byte,
// whatever it lacks, adds or has of the wrong type.
#pragma once

#include "orchestrator/record/collective_record.hpp"
#include "orchestrator/record/fields.hpp"
#include "orchestrator/record/node_record.hpp"
#include "orchestrator/record/training_record.hpp"

namespace parorch {

TrainingRecord training_record(Json json);
NodeRecord node_record(Json json);

/// These read each element as that kind, whichever it is.
TrainingRecords training_records(Records records);
CollectiveRecords collective_records(Records records);
NodeRecords node_records(Records records);

Json record_json(const TrainingRecord& record);
Json record_json(const CollectiveRecord& record);
Json record_json(const NodeRecord& record);

template <class Record>
Records records_json(const std::vector<Record>& records) {
  Records all;
  all.reserve(records.size());
  for (const Record& record : records) all.push_back(record_json(record));
  return all;
}

/// What merging and counting need of a record of any kind. It is far cheaper to read than the
/// whole.
struct RecordHeading {
  Text id;
  Field<Status> status;
  Text started;
  Text model_size;
  Text strategy;
  Count parameters;
  OpenList attempts;
};

RecordHeading heading_of(const Json& record);

struct RecordField {
  const char* name;
  const char* type;  ///< JSON Schema's, of a value that is not null.
};

/// The top-level fields of a training record, in order.
std::vector<RecordField> record_fields();

}  // namespace parorch
