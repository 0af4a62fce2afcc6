#include "orchestrator/compare/ours.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "common/analysis/breakdown.hpp"
#include "common/analysis/cost.hpp"
#include "common/base/error.hpp"
#include "common/base/text.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/config/resolve.hpp"
#include "common/plan/layouts.hpp"
#include "common/train/step.hpp"
#include "orchestrator/comm/sizes.hpp"
#include "orchestrator/compare/phrases.hpp"
#include "orchestrator/record/secrets.hpp"
#include "orchestrator/record/speed.hpp"
#include "orchestrator/record/spread.hpp"
#include "orchestrator/report/ranking.hpp"

namespace parorch::compare {
namespace {

using Names = std::set<std::string_view>;

double number(const Json& json, std::string_view path) {
  return std::max(0.0, number_field(json, path).value_or(0));
}

template <class Value>
double number(const Field<Value>& figure) {
  return std::max(0.0, figure.number().value_or(0));
}

std::string value_text(const Json& value) {
  if (!value.is_array()) return value.is_null() ? "none" : short_name(plain_text(value), 120);
  std::vector<std::string> parts;
  for (const Json& part : value) parts.push_back(plain_text(part));
  return short_name(joined(parts), 120);
}

const Json& object_at(const Json& json, std::string_view path) {
  static const Json empty = Json::object();
  const Json& value = field(json, path);
  return value.is_object() ? value : empty;
}

/// Nothing for a key that cannot change a step's time.
std::optional<Topic> topic_of_key(const std::string& key) {
  static const Names ignored = {
      "warmup", "steps",        "duration", "repeat",        "seed",       "lr",
      "fault",  "weight_decay", "timeout",  "stall_timeout", "share_gpus", "memory_limit"};
  static const Names work = {"model",
                             "command",
                             "params",
                             "tp",
                             "pp",
                             "cp",
                             "ep",
                             "shard_ranks",
                             "recompute_layers",
                             "pipeline_schedule",
                             "routing",
                             "capacity_factor",
                             "strategy",
                             "ranks",
                             "batch",
                             "global_batch",
                             "seq",
                             "recompute",
                             "micro_batch",
                             "offload",
                             "sequence_parallel",
                             "virtual_stages"};
  if (ignored.contains(key)) return std::nullopt;
  if (work.contains(key)) return Topic::work;
  if (key.ends_with("dtype")) return Topic::precision;
  if (key == "backend") return Topic::device;
  if (key == "nodes") return Topic::transport;
  const bool binds = key == "threads" || key.starts_with("bind") || key.ends_with("cores");
  return binds ? Topic::binding : Topic::setting;
}

void add_fact(Profile& profile, Topic topic, const std::string& name, const Json& value) {
  if (!value.is_null()) profile.facts.push_back({topic, name, value_text(value)});
}

void add_variables(Profile& profile, const Json& variables) {
  const Json shown = shown_env(variables);
  for (const auto& item : shown.items()) {
    const std::string& name = item.key();
    if (std::ranges::count(profile.facts, name, &Fact::name) > 0) continue;
    const bool moves_data = name.starts_with("NCCL_") || name.starts_with("GLOO_");
    profile.facts.push_back(
        {moves_data ? Topic::transport : Topic::setting, name, value_text(item.value()), true});
  }
}

/// From those fields of a record of any kind.
void add_machine(Profile& profile, const Json& machine, const Json& gpu, const Json& timing) {
  const Json& devices = field(machine, "devices");
  add_fact(profile, Topic::device, "GPU",
           devices.is_array() && !devices.empty() ? field(devices[0], "name") : gpu);
  // A GPU's step hardly depends on its host.
  add_fact(profile, profile.on_gpu ? Topic::place : Topic::device, "CPU", field(machine, "cpu"));
  add_fact(profile, Topic::binding, "usable cores", field(machine, "usable_cores"));
  add_fact(profile, Topic::binding, "timing", timing);
  add_fact(profile, Topic::place, "hosts", field(machine, "hosts"));
  add_fact(profile, Topic::version, "BLAS kernels", field(machine, "blas_core"));
  add_fact(profile, Topic::version, "parorch", field(machine, "parorch.version"));
  add_fact(profile, Topic::version, "worker build", field(machine, "parorch.worker_build"));
  for (const auto& item : object_at(machine, "versions").items())
    add_fact(profile, Topic::version, item.key(), item.value());
  add_fact(profile, Topic::version, "NCCL library", field(machine, "nccl_library"));
  if (machine.contains("nccl_network_plugin")) {
    add_fact(profile, Topic::transport, "NCCL network plugin",
             value_text(machine["nccl_network_plugin"]));
  }
  add_variables(profile, object_at(machine, "nccl_settings"));
  profile.nodes = static_cast<int>(field(machine, "hosts").size());
}

void add_config(Profile& profile, const TrainingRecord& record) {
  const Json config = record.config.is_object() ? record.config : Json::object();
  for (const auto& item : config.items()) {
    const std::optional<Topic> topic = topic_of_key(item.key());
    if (!topic || item.key() == "env") continue;
    Fact& fact = profile.facts.emplace_back(Fact{*topic, item.key(), value_text(item.value())});
    if (!item.value().is_structured())
      fact.flag = flags_of({{item.key(), item.value().is_null() ? "none" : item.value()}});
  }
  if (!record.rest.contains("config") && config.empty()) {
    add_fact(profile, Topic::work, "model", record.model_size.json());
    add_fact(profile, Topic::work, "strategy", record.strategy.json());
    add_fact(profile, Topic::work, "ranks", record.num_gpus.json());
  }
  add_variables(profile, object_at(config, "env"));
  add_fact(profile, Topic::setting, "engine", report::engine_of(record));
  add_fact(profile, Topic::setting, "attention", record.attention.json());
  add_fact(profile, Topic::binding, "configs run beside it", record.neighbours.json());
  std::vector<std::string> cores;
  for (const Json& rank : *record.binding) cores.push_back(text_field(rank, "cores"));
  if (!cores.empty()) add_fact(profile, Topic::binding, "cores by rank", joined(cores, " | "));
}

/// The worst rank's, since it sets the pace.
void add_telemetry(Profile& profile, const TrainingRecord& record) {
  struct Reading {
    const char* field;
    const char* name;
    const char* unit;
  };
  for (const Reading& reading : {Reading{"sm_clock_mhz", "SM clock", " MHz"},
                                 {"memory_clock_mhz", "memory clock", " MHz"},
                                 {"power_cap_w", "power cap", " W"},
                                 {"pcie_generation", "PCIe generation", ""},
                                 {"pcie_width", "PCIe lanes", ""}}) {
    std::vector<double> values;
    for (const Json& rank : *record.telemetry) {
      if (const auto value = number_field(rank, reading.field)) values.push_back(*value);
    }
    if (values.empty()) continue;
    const std::string value = fmt::format("{:.0f}{}", quantile(values, 0), reading.unit);
    profile.facts.push_back({Topic::health, reading.name, value, false, 0.04});
  }
  std::set<std::string> reasons;
  for (const Json& rank : *record.telemetry) {
    for (const Json& reason : field(rank, "throttle_reasons")) reasons.insert(plain_text(reason));
  }
  if (!record.telemetry->empty()) {
    add_fact(profile, Topic::health, "throttling",
             reasons.empty() ? "none" : joined({reasons.begin(), reasons.end()}));
  }
}

/// A record names its operations, and only the operation knows its category.
template <std::size_t... Kinds>
Category operation_category(const std::string& name, std::index_sequence<Kinds...> /*kinds*/) {
  for (const Op& operation : {Op(std::in_place_index<Kinds>)...}) {
    if (parorch::name_of(operation) == name) return category_of(operation);
  }
  return Category::other_compute;
}

RankTimes rank_times(const Json& breakdown, double step_ms) {
  const double scale = step_ms / number(breakdown, "step_ms");
  RankTimes times{.bubble_ms = scale * number(breakdown, "bubble_ms")};
  for (std::size_t i = 0; i < kCategoryNames.size(); ++i)
    times.parts.at(i).ms = scale * number(field(breakdown, "categories_ms"), kCategoryNames.at(i));
  for (const Json& entry : field(breakdown, "operations")) {
    const std::string name = text_field(entry, "operation");
    const double ms = scale * number(entry, "ms");
    const Category category =
        operation_category(name, std::make_index_sequence<std::variant_size_v<Op>>());
    times[category].kernels[name].add({number(entry, "calls"), ms, ms});
  }
  for (const Json& entry : field(breakdown, "collectives")) {
    const std::string group = text_field(entry, "group");
    if (group == "pipeline" || group == "embedding") continue;  // They count as the bubble.
    times[Category::communication]
        .kernels[fmt::format("{} ({})", text_field(entry, "collective"), group)]
        .add({number(entry, "calls"), scale * number(entry, "exposed_ms"),
              scale * number(entry, "total_ms"), number(entry, "bytes")});
  }
  CategoryTime& idle = times[Category::idle];
  const double rest_ms = idle.ms - times.bubble_ms;
  if (times.bubble_ms > 0) idle.kernels[kBubble] = {0, times.bubble_ms, times.bubble_ms};
  idle.kernels["between operations"] = {0, rest_ms, rest_ms};
  return times;
}

void add_breakdown(Profile& profile, const TrainingRecord& record) {
  const std::vector<Json>& all = *record.breakdown;
  const auto is_whole = [](const Json& rank) { return number(rank, "step_ms") > 0; };
  if (!record.breakdown.is_well_formed() || all.empty() ||
      !std::all_of(all.begin(), all.end(), is_whole))
    return;
  const Json& hosts = field(record.machine, "hosts");
  double longest_ms = 0;
  for (const Json& breakdown : all) {
    const std::size_t rank = profile.ranks.size();
    RankTimes& times = profile.ranks.emplace_back(rank_times(breakdown, profile.total_ms));
    times.rank = static_cast<int>(rank);
    if (hosts.is_array() && !hosts.empty() && all.size() % hosts.size() == 0)
      times.host = value_text(hosts[rank / (all.size() / hosts.size())]);
    longest_ms = std::max(longest_ms, number(breakdown, "step_ms"));
  }
  profile.world_size = static_cast<int>(all.size());
  if (std::abs(longest_ms / profile.total_ms - 1) > 0.25) {
    profile.notes.push_back(fmt::format(
        "its breakdown is scaled from a step of {}, far from the median, and so is rough",
        format_time(longest_ms)));
  }
}

std::string collective_name(const CollectiveRecord& record) {
  std::string name = record.collective.text();
  if (const std::string op = record.op.text(); !op.empty() && op != "sum") name += " " + op;
  if (const std::string type = record.dtype.text(); !type.empty() && type != "float32")
    name += " " + type;
  const std::string group = record.group.text();
  if (group != "flatview") name += " " + group + " " + plain_text(record.members.json());
  if (record.mxm == true) name += " mxm";
  return fmt::format("{} {}", name,
                     comm::format_size(std::llround(std::min(number(record.bytes), 1e18))));
}

using Collectives = std::map<std::string, const CollectiveRecord*>;

/// The latest of each.
Collectives timed_collectives(const CollectiveRecords& records) {
  Collectives timed;
  for (const CollectiveRecord& record : records) {
    if (record.status != Status::ok || number(record.latency_us->median) <= 0) continue;
    const CollectiveRecord*& kept = timed[collective_name(record)];
    if (kept == nullptr || kept->started.text() <= record.started.text()) kept = &record;
  }
  return timed;
}

Profile collective_profile(const Collectives& own, const Collectives& other) {
  Profile profile{.source = Source::collectives, .clock = "for one call of each", .ranks = {{}}};
  CategoryTime& part = profile.ranks.front()[Category::communication];
  std::map<std::string, std::set<std::string>> settings;
  const CollectiveRecord* last = nullptr;
  for (const auto& [name, record] : own) {
    if (!other.contains(name)) continue;
    last = record;
    const double ms = number(record->latency_us->median) / 1e3;
    part.kernels[name] = {1, ms, ms};
    profile.total_ms = part.ms += ms;
    const Spread spread = rate_spread(1, record->latency_us->samples);
    profile.noise_below = std::max(profile.noise_below, 1 - 1 / spread.high);
    profile.noise_above = std::max(profile.noise_above, 1 - spread.low);
    const Json setting = {
        {"transport", record->transport.json()}, {"algorithm", record->algorithm.json()},
        {"protocol", record->protocol.json()},   {"backend", record->backend.json()},
        {"ranks", record->ranks.json()},         {"nodes", record->nodes.json()}};
    for (const auto& item : setting.items()) settings[item.key()].insert(value_text(item.value()));
    for (const auto& alarm : *record->alarms) {
      const std::string text = alarm->text.text();
      if (std::ranges::count(profile.alarms, text) == 0) profile.alarms.push_back(text);
    }
  }
  if (last == nullptr) {
    throw InputError(
        "no collective ended ok in both; run parorch comm with the same options on each side");
  }
  for (const auto& [key, values] : settings) {
    add_fact(profile, key == "ranks" ? Topic::work : Topic::transport, key,
             joined({values.begin(), values.end()}));
  }
  add_machine(profile, last->machine, nullptr, last->timing.json());
  if (const std::size_t alone = own.size() - part.kernels.size(); alone > 0) {
    profile.notes.push_back(fmt::format(
        "{} of its collectives have no time on the other side, and are left out", alone));
  }
  profile.command = fmt::format("parorch comm --pairs --ranks {}", number(last->ranks));
  if (profile.nodes > 1) {
    profile.command =
        fmt::format("salloc --nodes {0} {1} --nodes {0}", profile.nodes, profile.command);
  }
  return profile;
}

void add_links(Profile& profile, const Fabric& fabric, const char* where) {
  constexpr double kMessageBytes = 64e6;
  CategoryTime& part = profile.ranks.front()[Category::communication];
  for (std::size_t i = 0; i < fabric.size(); ++i) {
    const Wire& wire = fabric.at(i);
    const std::string name = fmt::format("{} {}", kExchangeNames.at(i), where);
    for (const double bytes : {1e3, kMessageBytes}) {
      const double ms = wire.latency_us / 1e3 + bytes / wire.gb_per_s / 1e6;
      part.kernels[fmt::format("{}, {}", name, bytes == kMessageBytes ? "64 MB" : "1 kB")] = {1, ms,
                                                                                              ms};
      part.ms += ms;
    }
  }
  profile.facts.push_back({Topic::transport, fmt::format("all-reduce bandwidth {}", where),
                           fmt::format("{:.4g} GB/s", fabric.front().gb_per_s), false, 0.02});
}

}  // namespace

void add_record_facts(Profile& profile, const TrainingRecord& record) {
  profile.on_gpu = !record.gpu.is_null();
  add_config(profile, record);
  add_machine(profile, record.machine, record.gpu.json(), record.timing.json());
  add_telemetry(profile, record);
  if (record.timing == "shared")
    profile.notes.emplace_back("its ranks shared a GPU or cores, which says little of real speed");
}

std::optional<Profile> record_profile(const TrainingRecord& record) {
  const double samples = report::global_batch(record);
  const double rate = number(record.throughput_samples_per_sec);
  Profile profile{.clock = "a step",
                  .total_ms = number(record.step_ms->median),
                  .work = samples * number(record.seq_len),
                  .work_unit = "token"};
  if (profile.total_ms == 0 && rate > 0) profile.total_ms = 1e3 * samples / rate;
  if (record.status != Status::ok || !profile.has_time()) return std::nullopt;
  const Spread speed = speed_of({&record}).value_or(rate_spread(1, record.step_ms->samples));
  profile.noise_below = 1 - speed.median / speed.high;
  profile.noise_above = 1 - speed.low / speed.median;
  add_record_facts(profile, record);
  add_breakdown(profile, record);
  if (record.timing == "projected") {
    profile.notes.emplace_back("its time is projected, not measured");
    profile.clock = "a projected step";
  }
  profile.command = report::command_of({.records = {&record}});
  return profile;
}

std::pair<Profile, Profile> collective_profiles(const CollectiveRecords& a,
                                                const CollectiveRecords& b) {
  const Collectives of_a = timed_collectives(a);
  const Collectives of_b = timed_collectives(b);
  return {collective_profile(of_a, of_b), collective_profile(of_b, of_a)};
}

Profile hardware_profile(const Hardware& hardware) {
  Profile profile{.source = Source::hardware,
                  .clock = "modelled, for a step of 125M and a message of each kind",
                  .on_gpu = hardware.gpu,
                  .ranks = {{}}};
  const Resolved run =
      resolve_config({{"model", "125M"}, {"ranks", 1}, {"backend", hardware.gpu ? "cuda" : "cpu"}});
  const Program program = build_step(run.config, run.model, 0);
  CostModel costs(hardware, run.config.dtype, 1);
  for (std::size_t i = 0; i < program.step.size(); ++i) {
    const auto computation = computation_at(program.step, i);
    if (!computation) continue;
    const double ms = costs.computation_ms(*computation);
    CategoryTime& part = profile.ranks.front()[category_of(program.step[i].op)];
    part.kernels[std::string(parorch::name_of(program.step[i].op))].add({1, ms, ms});
    part.ms += ms;
  }
  add_links(profile, hardware.links().inside_node, "inside a node");
  add_links(profile, hardware.links().between_nodes, "between nodes");
  profile.total_ms = profile.ranks.front().sum_ms();

  const auto add_rate = [&](const char* name, double rate, const char* unit) {
    profile.facts.push_back(
        {Topic::device, name, fmt::format("{:.4g} {}", rate, unit), false, 0.02});
  };
  add_fact(profile, Topic::device, "device",
           hardware.device.empty() ? hardware.name : hardware.device);
  add_fact(profile, Topic::device, "memory", format_bytes(hardware.memory_bytes));
  add_fact(profile, Topic::device, "devices of a node", hardware.devices_per_node);
  add_fact(profile, Topic::binding, "threads", hardware.threads);
  add_rate(
      "matrix rate",
      (hardware.gpu ? hardware.bf16_tflops : hardware.fp32_tflops) * hardware.matrix_efficiency,
      "TFLOP/s");
  add_rate("memory bandwidth", hardware.memory_gb_per_s * hardware.memory_efficiency, "GB/s");
  std::vector<std::string> assumed;
  for (const auto& [figures, source] : hardware.sources) {
    if (figures != "memory" && source.find("assumed") != std::string::npos)
      assumed.push_back(figures);
  }
  if (!assumed.empty()) profile.notes.push_back("assumed, not probed: " + joined(assumed));
  return profile;
}

}  // namespace parorch::compare
