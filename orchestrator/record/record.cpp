#include "orchestrator/record/record.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <ctime>
#include <set>

#include "common/base/text.hpp"
#include "common/model/inventory.hpp"
#include "common/model/load.hpp"
#include "orchestrator/record/fields.hpp"
#include "orchestrator/record/mfu.hpp"
#include "orchestrator/record/windows.hpp"

namespace parorch {
namespace {

constexpr int kSchema = 1;

template <class Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

Json finite_or_null(const std::optional<double>& value) {
  return value && std::isfinite(*value) ? Json(*value) : Json();
}

Json gigabytes(const Json& bytes) {
  return bytes.is_number() ? Json(bytes.get<double>() / 1e9) : Json();
}

bool batch_applies(const Resolved& run) { return run.uses("batch") || run.uses("global_batch"); }

/// The lowest rank's, of those that gave one.
const Json& first_figure(const GroupOutcome& group, std::string_view name) {
  static const Json missing;
  for (const RankReport& rank : group.ranks) {
    if (const Json& value = field(rank.figures, name); !value.is_null()) return value;
  }
  return missing;
}

Json by_rank(const GroupOutcome& group, const std::string& name) {
  Json values = Json::array();
  for (const RankReport& rank : group.ranks) values.push_back(rank.figures.value(name, Json()));
  return values;
}

const GroupOutcome& deciding_group(const std::vector<Round>& rounds) {
  for (const Round& round : rounds) {
    if (round.alone && round.alone->status != Status::ok) return *round.alone;
    for (const GroupOutcome& copy : round.copies) {
      if (copy.status != Status::ok) return copy;
    }
  }
  return rounds.front().copies.front();
}

void add_losses(Json& record, const GroupOutcome& group) {
  for (const auto& [number, step] : group_steps(group)) {
    if (step.loss) record["loss"].push_back(finite_or_null(step.loss));
    if (step.grad_norm) record["grad_norm"].push_back(finite_or_null(step.grad_norm));
  }
}

void add_memory(Json& record, const GroupOutcome& group) {
  if (!first_figure(group, "arena_bytes").is_null())
    record["arena_bytes"] = by_rank(group, "arena_bytes");
  const auto fullest = std::ranges::max_element(group.ranks, {}, [](const RankReport& rank) {
    return std::pair(number_field(rank.figures, "peak_bytes"),
                     number_field(rank.figures, "arena_bytes"));
  });
  if (fullest == group.ranks.end()) return;
  record["peak_gpu_mem_gb"] = gigabytes(field(fullest->figures, "peak_bytes"));
  record["device_gb"] = gigabytes(field(fullest->figures, "device_bytes"));
  if (const Json& memory = field(fullest->figures, "memory"); memory.is_object()) {
    for (const auto& part : memory.items())
      record["mem_profile"][part.key() + "_gb"] = gigabytes(part.value());
  }
}

void add_once(Json& list, const Json& value) {
  if (std::find(list.begin(), list.end(), value) == list.end()) list.push_back(value);
}

void add_figures(Json& record, const GroupOutcome& group, bool outside) {
  std::set<std::string> placed = {
      "arena_bytes", "peak_bytes", "device_bytes", "memory",
      "machine",     "notes",      "global_batch", protocol::kTimelineKey};
  for (const char* name : {"engine", "attention"}) {
    placed.insert(name);
    if (const Json& value = first_figure(group, name); value.is_string()) record[name] = value;
  }
  for (const char* name : {"parameters", "seq_len"}) {
    placed.insert(name);
    if (const Json& value = first_figure(group, name); value.is_number_unsigned())
      record[name] = value;
  }
  if (outside && !first_figure(group, "peak_bytes").is_null())
    record["figures"]["peak_bytes"] = by_rank(group, "peak_bytes");
  for (const RankReport& rank : group.ranks) {
    for (const Json& note : field(rank.figures, "notes")) {
      if (note.is_string()) add_once(record["notes"], note);
    }
    for (const auto& item : rank.figures.items()) {
      if (!placed.insert(item.key()).second) continue;
      const bool own_field =
          item.key() == "breakdown" || item.key() == "telemetry" || item.key() == "offload";
      (own_field && !outside ? record : record["figures"])[item.key()] = by_rank(group, item.key());
    }
  }
}

void add_binding(Json& record, const GroupOutcome& group) {
  if (std::ranges::all_of(group.ranks, &Json::is_null, &RankReport::binding)) return;
  for (const RankReport& rank : group.ranks) {
    Json& binding = record["binding"].emplace_back(rank.binding);
    if (binding.is_null()) continue;
    for (const Json& note : binding["notes"]) add_once(record["notes"], note);
    binding.erase("notes");
    binding["host"] = rank.host;
  }
}

void add_rates(Json& record, const Resolved& run) {
  const auto samples_per_s = number_field(record, "throughput_samples_per_sec");
  const auto seq = number_field(record, "seq_len");
  if (!samples_per_s || !seq) return;
  const double tokens_per_s = *samples_per_s * *seq;
  record["tokens_per_sec"] = tokens_per_s;
  const auto peak = peak_flops(text_field(record, "gpu"), run.config.dtype);
  if (!peak || record["timing"] == "shared" || !run.knows_model()) return;
  record["mfu"] = tokens_per_s * flops_per_token(run.model, static_cast<int>(*seq)) /
                  (*peak * run.config.ranks);
}

}  // namespace

void add_verdict(Json& record, const GroupOutcome& group) {
  record["status"] = status_name(group.status);
  if (!group.error.empty()) record["error"] = group.error;
  if (const auto& failure = group.failure) {
    record["failure"] = {{"rank", or_null(failure->rank)},   {"host", or_null(failure->host)},
                         {"phase", or_null(failure->phase)}, {"step", or_null(failure->step)},
                         {"evidence", failure->evidence},    {"hint", failure->hint}};
  }
}

void add_machine(Json& machine, const GroupOutcome& group) {
  Json hosts = Json::array();
  for (const RankReport& rank : group.ranks) {
    if (!rank.host.empty()) add_once(hosts, rank.host);
  }
  if (!hosts.empty()) machine["hosts"] = hosts;
  const Json& reported = first_figure(group, "machine");
  if (!reported.is_object()) return;
  for (const auto& item : reported.items()) {
    // What tells machines apart must not depend on how far a run came.
    Json& known = machine[item.key()];
    if (known.is_null()) known = item.value();
    if (item.key() == "versions" && item.value().is_object()) known.update(item.value());
  }
}

Json inputs_fingerprint(const Resolved& run) {
  if (find_preset(run.config.model) && run.config.tokens.empty()) return nullptr;
  std::string text = json_text(run.model);
  std::vector<std::string> files = run.model.weight_files;
  if (!run.config.tokens.empty()) files.push_back(run.config.tokens);
  for (const std::string& file : files) {
    std::error_code absent;
    text += fmt::format(" {} {}", std::filesystem::file_size(file, absent),
                        std::filesystem::last_write_time(file, absent).time_since_epoch().count());
  }
  return hash_text(text);
}

std::string timestamp() {
  using std::chrono::system_clock;
  const auto now = system_clock::now();
  const std::time_t seconds = system_clock::to_time_t(now);
  std::tm utc{};
  gmtime_r(&seconds, &utc);
  const auto micros = std::chrono::duration_cast<std::chrono::microseconds>(
      now - system_clock::from_time_t(seconds));
  return fmt::format("{}-{:02}-{:02}T{:02}:{:02}:{:02}.{:06}Z", utc.tm_year + 1900, utc.tm_mon + 1,
                     utc.tm_mday, utc.tm_hour, utc.tm_min, utc.tm_sec, micros.count());
}

const std::vector<RecordField>& record_fields() {
  static const std::vector<RecordField> fields = {
      {"schema", "integer"},
      {"id", "string"},
      {"engine", "string"},
      {"status", "string"},
      {"error", "string"},
      {"failure", "object"},
      {"strategy", "string"},
      {"model_size", "string"},
      {"num_gpus", "integer"},
      {"batch_size", "integer"},
      {"seq_len", "integer"},
      {"tp_size", "integer"},
      {"pp_size", "integer"},
      {"num_microbatches", "integer"},
      {"gpu", "string"},
      {"throughput_samples_per_sec", "number"},
      {"tokens_per_sec", "number"},
      {"mfu", "number"},
      {"step_ms", "object"},
      {"timing", "string"},
      {"prediction", "object"},
      {"projection", "object"},
      {"repeats", "object"},
      {"concurrency", "object"},
      {"neighbours", "integer"},
      {"peak_gpu_mem_gb", "number"},
      {"device_gb", "number"},
      {"mem_profile", "object"},
      {"arena_bytes", "array"},
      {"loss", "array"},
      {"grad_norm", "array"},
      {"parameters", "integer"},
      {"attention", "string"},
      {"breakdown", "array"},
      {"telemetry", "array"},
      {"offload", "array"},
      {"zenflow", "object"},
      {"binding", "array"},
      {"finetune", "object"},
      {"notes", "array"},
      {"figures", "object"},
      {"config", "object"},
      {"given_keys", "array"},
      {"inputs", "string"},
      {"command_files", "object"},
      {"machine", "object"},
      {"started", "string"},
      {"wall_s", "number"},
      {"logs", "string"},
      {"attempts", "array"},
  };
  return fields;
}

Json blank_record(const Resolved& run, const Json& machine, const Json& timing) {
  const Config& config = run.config;
  Json record = {{"schema", kSchema}, {"id", run.id}, {"engine", "parorch"}};
  for (const RecordField& field : record_fields()) record.emplace(field.name, nullptr);
  if (!config.command.empty())
    record["engine"] = std::filesystem::path(config.command.front()).filename().string();
  record["strategy"] = strategy_label(config);
  record["num_gpus"] = config.ranks;
  record["tp_size"] = config.tp;
  record["pp_size"] = config.pp;
  if (run.uses("model")) record["model_size"] = run.model.name;
  if (run.knows_model()) record["parameters"] = parameter_count(run.model);
  if (run.uses("seq")) record["seq_len"] = config.seq;
  if (batch_applies(run)) {
    record["batch_size"] = config.batch;
    if (!layout_problem(run)) record["num_microbatches"] = config.microbatches();
  }
  if (const Json& devices = field(machine, "devices"); !devices.empty())
    record["gpu"] = devices[0]["name"];
  record["timing"] = timing;
  record["notes"] = record["attempts"] = Json::array();
  if (!run.model_problem.empty()) {
    record["notes"].push_back(fmt::format(
        "the model is left to the command, and there is no MFU: {}", run.model_problem));
  }
  record["config"] = config;
  for (const Key& key : config_keys()) {
    if (!config.command.empty() && run.uses(key.name)) record["given_keys"].push_back(key.name);
  }
  record["inputs"] = inputs_fingerprint(run);
  record["machine"] = machine;
  record["started"] = timestamp();
  return record;
}

void complete_record(Json& record, const Resolved& run, const std::vector<Round>& rounds) {
  const GroupOutcome& group = deciding_group(rounds);
  add_verdict(record, group);
  add_losses(record, group);
  add_memory(record, group);
  add_binding(record, group);
  add_machine(record["machine"], group);
  add_figures(record, group, !run.config.command.empty());
  if (group.status != Status::ok) return;

  std::optional<double> samples;
  if (batch_applies(run)) samples = run.config.global_batch;
  if (const Json& said = first_figure(group, "global_batch");
      said.is_number_unsigned() && said > 0) {
    samples = said.get<double>();
    record["batch_size"] = ceil_div(said, run.config.ranks);
  }
  const bool windowed = run.config.offload == Offload::zenflow;
  add_speed(record, rounds, run.config.warmup, samples,
            windowed ? window_means(run.config) : nullptr);
  if (windowed) add_window_times(record, rounds, run.config);
  add_rates(record, run);
  if (const auto warning = noise_warning(record)) record["notes"].push_back(*warning);
  const auto steps = group_steps(group);
  if (!steps.empty() && steps.rbegin()->first < run.config.warmup) {
    record["notes"].push_back(
        fmt::format("all {} steps counted as warm-up, so none was timed; lower warmup from {}",
                    steps.size(), run.config.warmup));
  }
}

Json invalid_record(const Resolved& run, const std::string& reason) {
  Json record = blank_record(run, nullptr, nullptr);
  record["status"] = status_name(Status::invalid);
  record["error"] = reason;
  return record;
}

}  // namespace parorch
