// The record of one collective at one size on one group of ranks. docs/collectives.md describes
// each field, and training_record.hpp what `rest` holds.
#pragma once

#include "orchestrator/record/training_record.hpp"

namespace parorch {
namespace recorded {

/// In microseconds, of each call's slowest rank.
struct Latency {
  Number median;
  Number min;
  Number max;
  Number p99;
  List<double> samples;
  Json rest;
};

/// Fitted over the message sizes.
struct LinkFit {
  Number latency_us;
  Number busbw_gb_per_s;
  Json rest;
};

/// What a hardware profile expects of the link.
struct LinkProfile {
  Text name;
  Number latency_us;
  Number busbw_gb_per_s;
  Json rest;
};

struct RankAlarm {
  Text kind;
  List<std::int64_t> ranks;
  Text text;
  Json rest;
};

}  // namespace recorded

struct CollectiveRecord {
  Text task;
  Text collective;
  Text op;
  Text dtype;
  Count bytes;
  Count total_bytes;
  Text group;
  Count group_size;
  List<std::int64_t> members;
  Count ranks;
  Count nodes;
  Field<bool> pretend_nodes;
  Text backend;
  Text algorithm;
  Text protocol;
  Field<bool> mxm;
  Count calls_per_step;
  Text id;  ///< A hash of the fields above, so a new field goes below.
  Count schema;
  Field<Status> status;
  Text error;
  Field<recorded::Failure> failure;
  Field<bool> verified;
  Field<recorded::Latency> latency_us;
  Number algbw_gb_per_s;
  Number busbw_gb_per_s;
  List<double> rank_latency_us;
  Text timing;
  Text transport;
  Field<recorded::LinkFit> fit;
  Field<recorded::LinkProfile> profile;
  List<recorded::RankAlarm> alarms;
  Json machine;
  Text started;
  Text logs;
  List<std::string> notes;
  Json rest;
};

using CollectiveRecords = std::vector<CollectiveRecord>;

}  // namespace parorch
