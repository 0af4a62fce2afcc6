#include "orchestrator/accept/readings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "common/analysis/category.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "orchestrator/comm/task.hpp"
#include "orchestrator/record/record_json.hpp"
#include "orchestrator/record/spread.hpp"
#include "orchestrator/record/table.hpp"

namespace parorch {
namespace {

void add_reading(NodeRecord& node, const std::string& name, const char* unit, const Json& gpu,
                 const Spread& speed) {
  node.readings.edit().emplace_back(recorded::Reading{.name = name,
                                                      .unit = std::string(unit),
                                                      .gpu = Text::from(gpu),
                                                      .value = speed.median,
                                                      .low = speed.known ? speed.low : Number(),
                                                      .high = speed.known ? speed.high : Number()});
}

/// One for each `kind` and GPU.
void add_alarm(NodeRecord& node, const Json& gpu, const std::string& kind,
               const std::string& text) {
  const auto is_same = [&](const Field<recorded::NodeAlarm>& alarm) {
    return alarm->gpu.json() == gpu && alarm->kind == kind;
  };
  if (std::ranges::none_of(*node.alarms, is_same))
    node.alarms.edit().emplace_back(
        recorded::NodeAlarm{.gpu = Text::from(gpu), .kind = kind, .text = text});
}

/// Null on the CPU, and where ranks shared GPUs.
Json gpu_of_rank(const Json& machine, const std::string& timing, const Json& rank) {
  const Json& devices = field(machine, "devices");
  if (timing != "measured" || !rank.is_number_integer() || rank >= devices.size()) return nullptr;
  return field(devices[rank.get<std::size_t>()], "handle");
}

void add_health(NodeRecord& node, const Json& gpu, const Json& telemetry) {
  for (const Json& reason : field(telemetry, "throttle_reasons")) {
    // A healthy card reaches its power cap, and a site may set the clocks.
    if (reason == "power_cap" || reason == "clock_setting") continue;
    add_alarm(node, gpu, "throttled",
              fmt::format("throttled ({}) to {} of {} MHz", plain_text(reason),
                          text_field(telemetry, "sm_clock_mhz"),
                          text_field(telemetry, "sm_clock_limit_mhz")));
  }
  if (number_field(telemetry, "ecc_uncorrected") > 0)
    add_alarm(node, gpu, "ecc",
              text_field(telemetry, "ecc_uncorrected") + " uncorrected ECC errors");
  const auto width = number_field(telemetry, "pcie_width");
  if (width > 0 && width < number_field(telemetry, "pcie_width_limit")) {
    add_alarm(node, gpu, "pcie",
              fmt::format("its PCIe link is x{} of x{}", text_field(telemetry, "pcie_width"),
                          text_field(telemetry, "pcie_width_limit")));
  }
}

/// A step lasts as long on every rank, so a slow GPU shows only in the time that it computes.
void read_gpus(NodeRecord& node, const TrainingRecord& record, const std::string& name) {
  const std::vector<Json>& breakdown = *record.breakdown;
  const std::vector<Json>& telemetry = *record.telemetry;
  const auto stages = static_cast<std::size_t>(record.pp_size.number().value_or(1));
  for (std::size_t rank = 0; rank < breakdown.size(); ++rank) {
    const Json gpu = gpu_of_rank(record.machine, record.timing.text(), rank);
    if (gpu.is_null()) continue;
    if (rank < telemetry.size()) add_health(node, gpu, telemetry[rank]);
    double ms = 0;
    for (std::size_t i = 0; static_cast<Category>(i) < Category::communication; ++i)
      ms += number_field(field(breakdown[rank], "categories_ms"), kCategoryNames.at(i)).value_or(0);
    if (ms <= 0) continue;
    const std::string stage =
        stages > 1 ? fmt::format(" of stage {}", rank * stages / breakdown.size()) : "";
    add_reading(node, fmt::format("{}, computation{} alone", name, stage), "steps/s", gpu,
                {1e3 / ms});
  }
}

/// A time that is no plain measurement says so wherever it shows.
std::string timing_label(const std::string& timing) {
  return timing == "measured" ? "" : " (" + timing + ")";
}

}  // namespace

void fail_node(NodeRecord& node, const Field<Status>& status, const std::string& error) {
  if (!node.error.is_null()) return;
  node.status = status;
  node.error = error;
}

void read_computation(NodeRecord& node, const Json& profile, const Json& gpu) {
  // The rate of the type that was not timed keeps its proportion, so either tells peers apart.
  const bool bf16 = field(profile, "timed_dtype") == "bf16";
  if (const auto tflops = number_field(profile, bf16 ? "matrix.bf16_tflops" : "matrix.fp32_tflops"))
    add_reading(node, "matrix products", "TFLOP/s", gpu, {*tflops});
  if (const auto rate = number_field(profile, "memory.gb_per_s"))
    add_reading(node, "memory", "GB/s", gpu, {*rate});
}

void read_fabric(NodeRecord& node, const Json& profile) {
  const auto rate = number_field(profile, "inside_node.all-reduce.gb_per_s");
  if (rate && text_field(profile, "sources.inside_node").starts_with("probed"))
    add_reading(node, "all-reduce", "GB/s", nullptr, {*rate});
}

void read_verification(NodeRecord& node, const Json& verification) {
  for (const Json& layout : field(verification, "layouts")) {
    if (field(layout, "ok") != true)
      fail_node(node, Status::crash,
                text_field(layout, "strategy") + ": " + text_field(layout, "error"));
  }
}

void read_collectives(NodeRecord& node, const Json& printed) {
  const auto records = collective_records({printed.begin(), printed.end()});
  std::map<std::string, const CollectiveRecord*> largest;
  for (const CollectiveRecord& record : records) {
    std::vector<std::string> words;
    for (const Text* word : {&record.collective, &record.op, &record.dtype}) {
      if (word->value()) words.push_back(word->text());
    }
    if (*record.group_size != *record.ranks) words.push_back("on ranks " + record.members.text());
    const std::string name = joined(words, " ");
    for (const auto& alarm : *record.alarms) {
      const std::vector<Count>& ranks = *alarm->ranks;
      add_alarm(node,
                ranks.size() == 1
                    ? gpu_of_rank(record.machine, record.timing.text(), ranks[0].json())
                    : Json(),
                alarm->kind.text(), alarm->text.text());
    }
    if (record.status != Status::ok) {
      // What the library lacks is no fault of the node's.
      if (record.status != Status::invalid)
        fail_node(node, record.status, name + ": " + record.error.text());
      continue;
    }
    const CollectiveRecord*& kept = largest[name];
    if (kept == nullptr || *record.bytes > *kept->bytes) kept = &record;
  }
  for (const auto& [name, record] : largest) {
    const auto rate = record->busbw_gb_per_s.number();
    if (!rate) continue;
    add_reading(
        node,
        name + " at " + comm::format_size(*record->bytes) + timing_label(record->timing.text()),
        "GB/s", nullptr, rate_spread(*rate, record->latency_us->samples));
  }
}

void read_training(NodeRecord& node, const Json& printed) {
  const TrainingRecords records = training_records({printed.begin(), printed.end()});
  Records configs;
  for (const TrainingRecord& record : records) configs.push_back(record.config);
  const std::vector<std::string> differences = distinguishing_keys(configs);
  for (std::size_t i = 0; i < records.size(); ++i) {
    const TrainingRecord& record = records[i];
    const std::string model = record.model_size.text();
    std::string name = model.empty() ? record.engine.text() : model + " " + record.strategy.text();
    if (!differences[i].empty()) name += " " + differences[i];
    if (record.status != Status::ok) {
      const Json gpu =
          gpu_of_rank(record.machine, record.timing.text(), record.failure->rank.json());
      fail_node(node, record.status,
                fmt::format("{}{}: {}", name, gpu.is_null() ? "" : " on GPU " + plain_text(gpu),
                            outcome_line(record)));
      continue;
    }
    name += timing_label(record.timing.text());
    if (const auto speed = speed_of({&record})) {
      add_reading(node, name, "samples/s", nullptr, *speed);
    } else if (const auto ms = record.step_ms->median.number()) {
      add_reading(node, name, "steps/s", nullptr, rate_spread(1e3 / *ms, record.step_ms->samples));
    }
    read_gpus(node, record, name);
  }
}

}  // namespace parorch
