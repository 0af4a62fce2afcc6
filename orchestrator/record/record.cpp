#include "orchestrator/record/record.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <ctime>
#include <set>

#include "common/analysis/data_sheets.hpp"
#include "common/base/text.hpp"
#include "common/config/commands_model.hpp"
#include "common/model/fingerprint.hpp"
#include "common/model/inventory.hpp"
#include "common/model/load.hpp"
#include "common/protocol/expert_counts.hpp"
#include "orchestrator/record/expert_load.hpp"
#include "orchestrator/record/fields.hpp"
#include "orchestrator/record/windows.hpp"

namespace parorch {
namespace {

constexpr int kSchema = 1;

Number finite_or_null(const std::optional<double>& value) {
  return value && std::isfinite(*value) ? value : std::nullopt;
}

Number gigabytes(const Json& bytes) {
  return bytes.is_number() ? bytes.get<double>() / 1e9 : Number();
}

/// The lowest rank's, of those that gave one.
const Json& first_figure(const GroupOutcome& group, std::string_view name) {
  static const Json missing;
  for (const RankReport& rank : group.ranks) {
    if (const Json& value = field(rank.figures, name); !value.is_null()) return value;
  }
  return missing;
}

std::vector<Json> by_rank(const GroupOutcome& group, const std::string& name) {
  std::vector<Json> values;
  values.reserve(group.ranks.size());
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

void add_losses(TrainingRecord& record, const GroupOutcome& group) {
  for (const auto& [number, step] : group_steps(group)) {
    if (step.loss) record.loss.edit().emplace_back(finite_or_null(step.loss));
    if (step.grad_norm) record.grad_norm.edit().emplace_back(finite_or_null(step.grad_norm));
  }
}

void add_memory(TrainingRecord& record, const GroupOutcome& group) {
  if (!first_figure(group, "arena_bytes").is_null())
    record.arena_bytes = by_rank(group, "arena_bytes");
  const auto fullest = std::ranges::max_element(group.ranks, {}, [](const RankReport& rank) {
    return std::pair(number_field(rank.figures, "peak_bytes"),
                     number_field(rank.figures, "arena_bytes"));
  });
  if (fullest == group.ranks.end()) return;
  record.peak_gpu_mem_gb = gigabytes(field(fullest->figures, "peak_bytes"));
  record.device_gb = gigabytes(field(fullest->figures, "device_bytes"));
  if (const Json& memory = field(fullest->figures, "memory"); memory.is_object()) {
    for (const auto& part : memory.items())
      record.mem_profile[part.key() + "_gb"] = gigabytes(part.value()).json();
  }
}

void add_once(Json& list, const Json& value) {
  if (std::find(list.begin(), list.end(), value) == list.end()) list.push_back(value);
}

void add_note_once(TrainingRecord& record, const Json& note) {
  if (!note.is_string()) return;
  const std::string text = note;
  if (std::find(record.notes->begin(), record.notes->end(), text) == record.notes->end())
    record.notes.edit().emplace_back(text);
}

/// The field for a figure that the built-in engine reports by rank, if it has one.
OpenList* own_field(TrainingRecord& record, const std::string& figure) {
  if (figure == "breakdown") return &record.breakdown;
  if (figure == "telemetry") return &record.telemetry;
  return figure == "offload" ? &record.offload : nullptr;
}

void add_figures(TrainingRecord& record, const GroupOutcome& group, bool outside) {
  std::set<std::string> placed = {
      "arena_bytes", "peak_bytes", "device_bytes", "memory",
      "machine",     "notes",      "global_batch", protocol::kTimelineKey};
  for (const auto& [name, member] :
       {std::pair("engine", &record.engine), {"attention", &record.attention}}) {
    placed.insert(name);
    if (const Json& value = first_figure(group, name); value.is_string())
      *member = Text::from(value);
  }
  for (const auto& [name, member] :
       {std::pair("parameters", &record.parameters), {"seq_len", &record.seq_len}}) {
    placed.insert(name);
    if (const Json& value = first_figure(group, name); value.is_number_unsigned())
      *member = Count::from(value);
  }
  if (!outside) {
    placed.insert(protocol::kExpertCountsKey);
    add_expert_load(record, by_rank(group, protocol::kExpertCountsKey));
  }
  if (outside && !first_figure(group, "peak_bytes").is_null())
    record.figures["peak_bytes"] = by_rank(group, "peak_bytes");
  for (const RankReport& rank : group.ranks) {
    for (const Json& note : field(rank.figures, "notes")) add_note_once(record, note);
    for (const auto& item : rank.figures.items()) {
      if (!placed.insert(item.key()).second) continue;
      if (OpenList* member = outside ? nullptr : own_field(record, item.key())) {
        *member = by_rank(group, item.key());
      } else {
        record.figures[item.key()] = by_rank(group, item.key());
      }
    }
  }
}

void add_binding(TrainingRecord& record, const GroupOutcome& group) {
  if (std::ranges::all_of(group.ranks, &Json::is_null, &RankReport::binding)) return;
  for (const RankReport& rank : group.ranks) {
    Json& binding = record.binding.edit().emplace_back(rank.binding);
    if (binding.is_null()) continue;
    for (const Json& note : binding["notes"]) add_note_once(record, note);
    binding.erase("notes");
    binding["host"] = rank.host;
  }
}

void add_rates(TrainingRecord& record, const Resolved& run) {
  const auto samples_per_s = record.throughput_samples_per_sec.number();
  const auto seq = record.seq_len.number();
  if (!samples_per_s || !seq) return;
  const double tokens_per_s = *samples_per_s * *seq;
  record.tokens_per_sec = tokens_per_s;
  const auto peak = peak_flops(record.gpu.text(), run.config.dtype);
  if (!peak || record.timing == "shared" || !run.knows_model()) return;
  record.mfu = tokens_per_s * flops_per_token(run.model, static_cast<int>(*seq)) /
               (*peak * run.config.ranks);
}

}  // namespace

Field<recorded::Failure> failure_of(const GroupOutcome& group) {
  const std::optional<Failure>& failure = group.failure;
  if (!failure) return {};
  return recorded::Failure{.rank = failure->rank,
                           .host = failure->host,
                           .phase = failure->phase,
                           .step = failure->step,
                           .evidence = list_of_values(failure->evidence),
                           .hint = failure->hint};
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
  const bool by_name = goes_by_name(run.config, run.model);
  if (!by_name && preset_named(run.config.model) && run.config.tokens.empty() &&
      run.config.adapter.empty())
    return nullptr;
  const ModelSpec model = by_name ? known_by_name(run.config.model) : run.model;
  std::string text = json_text(model) + further_settings(model);
  std::vector<std::string> files = model.weight_files;
  if (run.model.lora && !run.config.adapter.empty()) files.push_back(run.model.lora->weight_file);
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

TrainingRecord blank_record(const Resolved& run, const Json& machine,
                            const std::optional<std::string>& timing) {
  const Config& config = run.config;
  TrainingRecord record{.schema = kSchema, .id = run.id, .engine = std::string("parorch")};
  if (!config.command.empty())
    record.engine = std::filesystem::path(config.command.front()).filename().string();
  record.strategy = strategy_label(config);
  record.num_gpus = config.ranks;
  record.tp_size = config.tp;
  record.pp_size = config.pp;
  if (run.uses("model")) record.model_size = run.model.name;
  if (run.knows_model()) {
    record.parameters = parameter_count(run.model);
    record.active_parameters = active_count(run.model);
  }
  // A command may freeze whatever it likes.
  if (config.command.empty() || run.model.lora)
    record.trainable_parameters = trainable_count(run.model);
  if (run.uses("seq")) record.seq_len = config.seq;
  if (run.knows_batch()) {
    record.batch_size = config.batch;
    if (!layout_problem(run)) record.num_microbatches = config.microbatches();
  }
  if (const Json& devices = field(machine, "devices"); !devices.empty())
    record.gpu = Text::from(devices[0]["name"]);
  record.timing = timing;
  record.notes = std::vector<Text>();
  record.attempts = std::vector<Json>();
  if (!run.model_problem.empty()) {
    record.notes.edit().emplace_back(fmt::format(
        "the model is left to the command, and there is no MFU: {}", run.model_problem));
  }
  record.config = config;
  for (const Key& key : config_keys()) {
    if (!config.command.empty() && run.uses(key.name))
      record.given_keys.edit().emplace_back(key.name);
  }
  record.inputs = Text::from(inputs_fingerprint(run));
  record.machine = machine;
  record.started = timestamp();
  return record;
}

void complete_record(TrainingRecord& record, const Resolved& run,
                     const std::vector<Round>& rounds) {
  const GroupOutcome& group = deciding_group(rounds);
  record.status = group.status;
  if (!group.error.empty()) record.error = group.error;
  record.failure = failure_of(group);
  add_losses(record, group);
  add_memory(record, group);
  add_binding(record, group);
  add_machine(record.machine, group);
  add_figures(record, group, !run.config.command.empty());
  if (group.status != Status::ok) return;

  std::optional<double> samples;
  if (run.knows_batch()) samples = run.config.global_batch;
  if (const Json& said = first_figure(group, "global_batch");
      said.is_number_unsigned() && said > 0) {
    samples = said.get<double>();
    record.batch_size = ceil_div(said, run.config.ranks);
  }
  const bool windowed = run.config.offload == Offload::zenflow;
  add_speed(record, rounds, run.config.warmup, samples,
            windowed ? window_means(run.config) : nullptr);
  if (windowed) add_window_times(record, rounds, run.config);
  add_rates(record, run);
  if (const auto warning = noise_warning(record)) record.notes.edit().emplace_back(*warning);
  const auto steps = group_steps(group);
  if (!steps.empty() && steps.rbegin()->first < run.config.warmup) {
    record.notes.edit().emplace_back(
        fmt::format("all {} steps counted as warm-up, so none was timed; lower warmup from {}",
                    steps.size(), run.config.warmup));
  }
}

TrainingRecord invalid_record(const Resolved& run, const std::string& reason) {
  TrainingRecord record = blank_record(run, nullptr, std::nullopt);
  record.status = Status::invalid;
  record.error = reason;
  return record;
}

}  // namespace parorch
