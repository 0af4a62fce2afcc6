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

TrainingRecord training_record(Json json) {
  return read_struct<TrainingRecord>(json.is_object() ? std::move(json) : Json::object());
}

TrainingRecords training_records(Records records) {
  TrainingRecords typed;
  typed.reserve(records.size());
  for (Json& record : records) typed.push_back(training_record(std::move(record)));
  return typed;
}

Json record_json(const TrainingRecord& record) { return write_struct(record); }

Records records_json(const TrainingRecords& records) {
  Records all;
  all.reserve(records.size());
  for (const TrainingRecord& record : records) all.push_back(record_json(record));
  return all;
}

Json failure_json(const Field<recorded::Failure>& failure) { return failure.json(); }

std::vector<RecordField> record_fields() {
  std::vector<RecordField> fields;
  const TrainingRecord blank;
  each_field(blank, [&](const char* name, const auto& member) {
    fields.push_back({name, schema_type(member)});
  });
  return fields;
}

}  // namespace parorch
