#include "orchestrator/record/record_json.hpp"

namespace parorch {
namespace {

template <class Given, class Struct>
concept MaybeConst = std::same_as<std::remove_const_t<Given>, Struct>;

// The fields' names in JSON, in the order in which they are written.

void each_field(MaybeConst<recorded::Failure> auto& failure, auto visit) {
  visit("rank", failure.rank);
  visit("host", failure.host);
  visit("phase", failure.phase);
  visit("step", failure.step);
  visit("evidence", failure.evidence);
  visit("hint", failure.hint);
}

void each_field(MaybeConst<recorded::StepTimes> auto& times, auto visit) {
  visit("median", times.median);
  visit("min", times.min);
  visit("max", times.max);
  visit("p95", times.p95);
  visit("samples", times.samples);
}

void each_field(MaybeConst<recorded::Prediction> auto& prediction, auto visit) {
  visit("hardware", prediction.hardware);
  visit("fits", prediction.fits);
  visit("device_gb", prediction.device_gb);
  visit("host_gb", prediction.host_gb);
  visit("step_ms", prediction.step_ms);
  visit("exposed_communication_ms", prediction.exposed_communication_ms);
  visit("bubble_ms", prediction.bubble_ms);
  visit("offload_ms", prediction.offload_ms);
  visit("step_error", prediction.step_error);
}

void each_field(MaybeConst<recorded::Projection> auto& projection, auto visit) {
  visit("hardware", projection.hardware);
  visit("exposed_communication_ms", projection.exposed_communication_ms);
  visit("bubble_ms", projection.bubble_ms);
  visit("communication_ms", projection.communication_ms);
  visit("stage_ms", projection.stage_ms);
  visit("forward_passes", projection.forward_passes);
}

void each_field(MaybeConst<recorded::Repeats> auto& repeats, auto visit) {
  visit("best", repeats.best);
  visit("median", repeats.median);
  visit("spread", repeats.spread);
  visit("samples", repeats.samples);
}

void each_field(MaybeConst<recorded::BestConcurrency> auto& best, auto visit) {
  visit("joint_samples_per_sec", best.joint_samples_per_sec);
  visit("one_copy_samples_per_sec", best.one_copy_samples_per_sec);
  visit("ratio", best.ratio);
}

void each_field(MaybeConst<recorded::Concurrency> auto& concurrency, auto visit) {
  visit("joint_samples_per_sec", concurrency.joint_samples_per_sec);
  visit("one_copy_samples_per_sec", concurrency.one_copy_samples_per_sec);
  visit("ratio", concurrency.ratio);
  visit("best", concurrency.best);
}

void each_field(MaybeConst<recorded::ZenFlow> auto& zenflow, auto visit) {
  visit("window_steps", zenflow.window_steps);
  visit("accumulate_ms", zenflow.accumulate_ms);
  visit("update_ms", zenflow.update_ms);
  visit("select_ms", zenflow.select_ms);
  visit("stall_ms", zenflow.stall_ms);
}

void each_field(MaybeConst<recorded::Finetune> auto& finetune, auto visit) {
  visit("settings", finetune.settings);
  visit("epochs", finetune.epochs);
  visit("resumed_from", finetune.resumed_from);
  visit("checkpoint", finetune.checkpoint);
  visit("held_out", finetune.held_out);
  visit("saved", finetune.saved);
}

void each_field(MaybeConst<TrainingRecord> auto& record, auto visit) {
  visit("schema", record.schema);
  visit("id", record.id);
  visit("engine", record.engine);
  visit("status", record.status);
  visit("error", record.error);
  visit("failure", record.failure);
  visit("strategy", record.strategy);
  visit("model_size", record.model_size);
  visit("num_gpus", record.num_gpus);
  visit("batch_size", record.batch_size);
  visit("seq_len", record.seq_len);
  visit("tp_size", record.tp_size);
  visit("pp_size", record.pp_size);
  visit("num_microbatches", record.num_microbatches);
  visit("gpu", record.gpu);
  visit("throughput_samples_per_sec", record.throughput_samples_per_sec);
  visit("tokens_per_sec", record.tokens_per_sec);
  visit("mfu", record.mfu);
  visit("step_ms", record.step_ms);
  visit("timing", record.timing);
  visit("prediction", record.prediction);
  visit("projection", record.projection);
  visit("repeats", record.repeats);
  visit("concurrency", record.concurrency);
  visit("neighbours", record.neighbours);
  visit("peak_gpu_mem_gb", record.peak_gpu_mem_gb);
  visit("device_gb", record.device_gb);
  visit("mem_profile", record.mem_profile);
  visit("arena_bytes", record.arena_bytes);
  visit("loss", record.loss);
  visit("grad_norm", record.grad_norm);
  visit("parameters", record.parameters);
  visit("active_parameters", record.active_parameters);
  visit("trainable_parameters", record.trainable_parameters);
  visit("dropped_tokens", record.dropped_tokens);
  visit("max_expert_load", record.max_expert_load);
  visit("attention", record.attention);
  visit("breakdown", record.breakdown);
  visit("telemetry", record.telemetry);
  visit("offload", record.offload);
  visit("zenflow", record.zenflow);
  visit("binding", record.binding);
  visit("finetune", record.finetune);
  visit("notes", record.notes);
  visit("figures", record.figures);
  visit("config", record.config);
  visit("given_keys", record.given_keys);
  visit("inputs", record.inputs);
  visit("command_files", record.command_files);
  visit("machine", record.machine);
  visit("started", record.started);
  visit("wall_s", record.wall_s);
  visit("logs", record.logs);
  visit("attempts", record.attempts);
}

void each_field(MaybeConst<recorded::Latency> auto& latency, auto visit) {
  visit("median", latency.median);
  visit("min", latency.min);
  visit("max", latency.max);
  visit("p99", latency.p99);
  visit("samples", latency.samples);
}

void each_field(MaybeConst<recorded::LinkFit> auto& fit, auto visit) {
  visit("latency_us", fit.latency_us);
  visit("busbw_gb_per_s", fit.busbw_gb_per_s);
}

void each_field(MaybeConst<recorded::LinkProfile> auto& profile, auto visit) {
  visit("name", profile.name);
  visit("latency_us", profile.latency_us);
  visit("busbw_gb_per_s", profile.busbw_gb_per_s);
}

void each_field(MaybeConst<recorded::RankAlarm> auto& alarm, auto visit) {
  visit("kind", alarm.kind);
  visit("ranks", alarm.ranks);
  visit("text", alarm.text);
}

void each_field(MaybeConst<CollectiveRecord> auto& record, auto visit) {
  visit("task", record.task);
  visit("collective", record.collective);
  visit("op", record.op);
  visit("dtype", record.dtype);
  visit("bytes", record.bytes);
  visit("total_bytes", record.total_bytes);
  visit("group", record.group);
  visit("group_size", record.group_size);
  visit("members", record.members);
  visit("ranks", record.ranks);
  visit("nodes", record.nodes);
  visit("pretend_nodes", record.pretend_nodes);
  visit("backend", record.backend);
  visit("algorithm", record.algorithm);
  visit("protocol", record.protocol);
  visit("mxm", record.mxm);
  visit("calls_per_step", record.calls_per_step);
  visit("id", record.id);
  visit("schema", record.schema);
  visit("status", record.status);
  visit("error", record.error);
  visit("failure", record.failure);
  visit("verified", record.verified);
  visit("latency_us", record.latency_us);
  visit("algbw_gb_per_s", record.algbw_gb_per_s);
  visit("busbw_gb_per_s", record.busbw_gb_per_s);
  visit("rank_latency_us", record.rank_latency_us);
  visit("timing", record.timing);
  visit("transport", record.transport);
  visit("fit", record.fit);
  visit("profile", record.profile);
  visit("alarms", record.alarms);
  visit("machine", record.machine);
  visit("started", record.started);
  visit("logs", record.logs);
  visit("notes", record.notes);
}

void each_field(MaybeConst<recorded::Reading> auto& reading, auto visit) {
  visit("name", reading.name);
  visit("unit", reading.unit);
  visit("gpu", reading.gpu);
  visit("value", reading.value);
  visit("low", reading.low);
  visit("high", reading.high);
}

void each_field(MaybeConst<recorded::NodeAlarm> auto& alarm, auto visit) {
  visit("gpu", alarm.gpu);
  visit("kind", alarm.kind);
  visit("text", alarm.text);
}

void each_field(MaybeConst<NodeRecord> auto& record, auto visit) {
  visit("schema", record.schema);
  visit("id", record.id);
  visit("check", record.check);
  visit("node", record.node);
  visit("status", record.status);
  visit("error", record.error);
  visit("readings", record.readings);
  visit("alarms", record.alarms);
  visit("machine", record.machine);
  visit("started", record.started);
  visit("logs", record.logs);
  visit("attempts", record.attempts);
}

void each_field(MaybeConst<RecordHeading> auto& heading, auto visit) {
  visit("id", heading.id);
  visit("status", heading.status);
  visit("started", heading.started);
  visit("model_size", heading.model_size);
  visit("strategy", heading.strategy);
  visit("parameters", heading.parameters);
  visit("attempts", heading.attempts);
}

/// `stored` is null if there is no such field, and is left holding null.
template <class Value>
void take_member(Field<Value>& member, Json* stored) {
  member = stored == nullptr ? Field<Value>(Absent()) : Field<Value>::from(std::move(*stored));
}

void take_member(Json& member, Json* stored) {
  if (stored != nullptr) member = std::move(*stored);
}

template <class Value>
void put_member(Json& object, const char* name, const Field<Value>& member, bool /*was_read*/) {
  if (!member.is_absent()) object[name] = member.json();
}

void put_member(Json& object, const char* name, const Json& member, bool was_read) {
  if (!was_read || !member.is_null()) object[name] = member;
}

template <class Record>
std::vector<Record> read_each(Records records) {
  std::vector<Record> typed;
  typed.reserve(records.size());
  for (Json& record : records) typed.push_back(read_struct<Record>(std::move(record)));
  return typed;
}

const char* schema_type(const Text& /*member*/) { return "string"; }
const char* schema_type(const Field<Status>& /*member*/) { return "string"; }
const char* schema_type(const Count& /*member*/) { return "integer"; }
const char* schema_type(const Number& /*member*/) { return "number"; }
const char* schema_type(const Json& /*member*/) { return "object"; }
template <class Element>
const char* schema_type(const Field<std::vector<Element>>& /*member*/) {
  return "array";
}
template <class Struct>
const char* schema_type(const Field<Struct>& /*member*/) {
  return "object";
}

}  // namespace

template <class Struct>
Struct read_struct(Json object) {
  if (!object.is_object()) object = Json::object();
  Struct fields;
  each_field(fields, [&](const char* name, auto& member) {
    const auto found = object.find(std::string_view(name));
    take_member(member, found == object.end() ? nullptr : &*found);
  });
  fields.rest = std::move(object);
  return fields;
}

template <class Struct>
Json write_struct(const Struct& fields) {
  const bool was_read = !fields.rest.is_null();
  Json object = fields.rest;
  each_field(fields, [&](const char* name, const auto& member) {
    put_member(object, name, member, was_read);
  });
  return object;
}

TrainingRecord training_record(Json json) { return read_struct<TrainingRecord>(std::move(json)); }

NodeRecord node_record(Json json) { return read_struct<NodeRecord>(std::move(json)); }

TrainingRecords training_records(Records records) {
  return read_each<TrainingRecord>(std::move(records));
}

CollectiveRecords collective_records(Records records) {
  return read_each<CollectiveRecord>(std::move(records));
}

NodeRecords node_records(Records records) { return read_each<NodeRecord>(std::move(records)); }

Json record_json(const TrainingRecord& record) { return write_struct(record); }

Json record_json(const CollectiveRecord& record) { return write_struct(record); }

Json record_json(const NodeRecord& record) { return write_struct(record); }

RecordHeading heading_of(const Json& record) {
  RecordHeading heading;
  each_field(heading, [&](const char* name, auto& member) {
    Json copy = field(record, name);
    take_member(member, &copy);
  });
  return heading;
}

std::vector<RecordField> record_fields() {
  std::vector<RecordField> fields;
  const TrainingRecord blank;
  each_field(blank, [&](const char* name, const auto& member) {
    fields.push_back({name, schema_type(member)});
  });
  return fields;
}

}  // namespace parorch
