// The record of one check of one node. docs/acceptance.md describes each field, and
// training_record.hpp what `rest` holds.
#pragma once

#include "orchestrator/record/typed_field.hpp"

namespace parorch {
namespace recorded {

/// A speed, with its spread if that is known.
struct Reading {
  Text name;
  Text unit;
  Text gpu;  ///< Null for the whole node.
  Number value;
  Number low;
  Number high;
  Json rest;
};

struct NodeAlarm {
  Text gpu;
  Text kind;
  Text text;
  Json rest;
};

}  // namespace recorded

struct NodeRecord {
  Count schema;
  Text id;
  Text check;
  Text node;
  Field<Status> status;  ///< Null while the node has not answered.
  Text error;
  List<recorded::Reading> readings;
  List<recorded::NodeAlarm> alarms;
  Json machine;
  Text started;
  Text logs;
  OpenList attempts;
  Json rest;
};

using NodeRecords = std::vector<NodeRecord>;

}  // namespace parorch
