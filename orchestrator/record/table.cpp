#include "orchestrator/record/table.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "common/base/text.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/config/keys.hpp"
#include "orchestrator/record/secrets.hpp"

namespace parorch {
namespace {

using Row = std::vector<std::string>;

std::optional<double> speed(const TrainingRecord& record) {
  if (record.status != Status::ok) return std::nullopt;
  return record.throughput_samples_per_sec.number();
}

bool varies(const Records& configs, const std::string& name) {
  if (configs.empty()) return false;
  const Json& first = field(configs.front(), name);
  return std::ranges::any_of(configs, [&](const Json& config) {
    const auto found = config.find(name);
    return found == config.end() ? !first.is_null() : *found != first;
  });
}

/// What goes without saying: a feature that is off, or else the value that most configs have.
Json usual_value(const Records& configs, const Key& key) {
  Json fixed = key.codec.write(Config());
  if (key.set_default == nullptr && (!fixed.is_number() || fixed == 1)) return fixed;
  std::map<std::string, std::size_t> counts;
  for (const Json& config : configs) {
    const Json& value = field(config, key.name);
    if (2 * ++counts[plain_text(value)] > configs.size()) return value;
  }
  return nullptr;
}

std::string projection_line(const TrainingRecord& record) {
  Row parts;
  if (const auto taken = record.device_gb.number())
    parts.push_back(format_gigabytes(taken) + " with the allocator's cache, CUDA and NCCL");
  const auto ms = record.projection->communication_ms.number();
  parts.push_back(fmt::format("{}communication modelled for {} × {}",
                              ms ? format_figure(ms) + " ms of " : "", record.num_gpus.text(),
                              record.projection->hardware.text()));
  if (record.pp_size.number() > 1)
    parts.push_back(format_figure(record.projection->bubble_ms.number()) + " ms of bubble");
  return joined(parts, "; ");
}

}  // namespace

std::optional<double> peak_memory_gb(const TrainingRecord& record) {
  const auto peak = record.peak_gpu_mem_gb.number();
  return peak ? peak : number_field(record.rest, "peak_gpu_mem_gb_rank0");
}

bool is_command(const TrainingRecord& record) {
  const Json& command = field(record.config, "command");
  return command.is_array() && !command.empty();
}

bool is_approximate(const TrainingRecord& record) {
  return field(record.config, "offload") == "zenflow";
}

bool chose_key(const TrainingRecord& record, const std::string& name) {
  if (!is_command(record)) return true;
  if (const auto& given = record.given_keys; given.is_well_formed())
    return std::find(given->begin(), given->end(), name) != given->end();
  // An older record does not say. A program that named its engine was written for parorch's keys,
  // and otherwise a key that is off its fixed default was set by someone.
  const std::string program = plain_text(field(record.config, "command").front());
  if (!program.ends_with(record.engine.text())) return true;
  const Key* key = find_key(name);
  return key == nullptr || field(record.config, name) != key->codec.write(Config()) ||
         json_text(field(record.config, "command")).find("{" + name + "}") != std::string::npos;
}

Json chosen_config(const TrainingRecord& record) {
  Json config = record.config;
  if (!is_command(record)) return config;
  for (const auto& item : config.items()) {
    const bool follows = item.key() == "global_batch" && chose_key(record, "batch");
    if (!follows && !chose_key(record, item.key())) item.value() = nullptr;
  }
  return config;
}

std::string layout_name(const TrainingRecord& record) {
  const auto chosen = [&](const char* key) { return chose_key(record, key); };
  if (chosen("strategy")) return record.strategy.text();
  const auto degree = [](const Count& size) {
    return static_cast<int>(std::clamp(size.number().value_or(1), 1.0, 1e9));
  };
  const std::string layout = chosen_layout({.tp = degree(record.tp_size),
                                            .pp = degree(record.pp_size),
                                            .cp = degree(Count::from(field(record.config, "cp"))),
                                            .ep = degree(Count::from(field(record.config, "ep")))},
                                           chosen);
  Row words;
  for (const Json& word : field(record.config, "command")) words.push_back(plain_text(word));
  return layout.empty() ? command_name(words) : layout;
}

std::string format_figure(const std::optional<double>& value) {
  if (!value) return "-";
  return fmt::format("{:.{}f}", *value, *value >= 100 ? 1 : *value >= 1 ? 2 : 3);
}

std::string format_percent(const std::optional<double>& part) {
  return part ? fmt::format("{:.1f}%", 100 * *part) : "-";
}

std::string format_gigabytes(const std::optional<double>& gigabytes) {
  return gigabytes ? format_bytes(static_cast<std::int64_t>(std::clamp(*gigabytes, 0.0, 1e9) * 1e9))
                   : "-";
}

Row distinguishing_keys(const Records& configs) {
  const std::set<std::string> shown = {
      "model",   "strategy",      "tp",        "pp", "cp", "ep", "global_batch", "command",
      "timeout", "stall_timeout", "share_gpus"};
  std::vector<Row> parts(configs.size());
  for (const Key& key : config_keys()) {
    const bool follows_ranks = key.name == "batch" && !varies(configs, "global_batch");
    if (shown.contains(key.name) || follows_ranks || !varies(configs, key.name)) continue;
    const Json usual = usual_value(configs, key);
    for (std::size_t i = 0; i < configs.size(); ++i) {
      const Json& value = field(configs[i], key.name);
      const bool follows_batch = key.name == "micro_batch" && value == field(configs[i], "batch") &&
                                 field(configs[i], "command").empty();
      if (value.is_null() || value == usual || follows_batch) continue;
      if (!value.is_object()) {
        parts[i].push_back(key.name + "=" + plain_text(value));
        continue;
      }
      const Json members = key.name == "env" ? shown_env(value) : value;
      for (const auto& item : members.items())
        parts[i].push_back(item.key() + "=" + plain_text(item.value()));
    }
  }
  Row texts;
  for (const Row& words : parts) texts.push_back(joined(words, " "));
  return texts;
}

std::string repeats_line(const TrainingRecord& record) {
  Row parts;
  if (const std::size_t count = record.repeats->samples->size(); count > 1) {
    parts.push_back(fmt::format("best of {} {}, spread {}", count,
                                format_figure(record.repeats->best.number()),
                                format_percent(record.repeats->spread.number())));
  }
  if (const auto stall_ms = record.zenflow->stall_ms.number()) {
    parts.push_back(fmt::format("accumulation steps {} ms, update steps {} ms, stall {} ms",
                                format_figure(record.zenflow->accumulate_ms.number()),
                                format_figure(record.zenflow->update_ms.number()),
                                format_figure(stall_ms)));
  }
  if (const auto ratio = record.concurrency->ratio.number()) {
    parts.push_back(fmt::format(
        "{} copies together {} samples/s, {:.2f}x one copy", text_field(record.config, "copies"),
        format_figure(record.concurrency->joint_samples_per_sec.number()), *ratio));
  }
  return joined(parts, "; ");
}

std::string outcome_line(const TrainingRecord& record) {
  const std::string status = record.status.text();
  if (record.status != Status::ok) return status_line(record.status, record.error);
  Row parts;
  if (speed(record)) parts.push_back(format_figure(speed(record)) + " samples/s");
  if (const auto tokens = record.tokens_per_sec.number(); tokens && is_command(record))
    parts.push_back(fmt::format("{:.0f} tokens/s", *tokens));
  if (const auto ms = record.step_ms->median.number())
    parts.push_back(format_figure(ms) + " ms a step");
  if (const std::string timing = record.timing.text();
      !parts.empty() && (timing == "shared" || timing == "projected"))
    parts.back() += " (" + timing + ")";
  if (const auto mfu = record.mfu.number()) parts.push_back("MFU " + format_percent(mfu));
  if (const auto peak = peak_memory_gb(record)) parts.push_back(format_gigabytes(peak));
  if (const double dropped = record.dropped_tokens.number().value_or(0); dropped > 0)
    parts.push_back(fmt::format("{:.0f} tokens dropped", dropped));
  return parts.empty() ? status : status + "  " + joined(parts);
}

std::string status_line(const Field<Status>& status, const Text& error) {
  return status == Status::ok ? status.text() : status.text() + "  " + error.text();
}

std::string format_record(const TrainingRecord& record) {
  std::string text = outcome_line(record) + "\n";
  const std::vector<Number>& losses = *record.loss;
  if (record.status == Status::ok && !losses.empty() && losses.front().number() &&
      losses.back().number()) {
    text += fmt::format("    loss {:.4f} to {:.4f} in {} steps\n", *losses.front(), *losses.back(),
                        losses.size());
  }
  if (const auto load = record.max_expert_load.number();
      load && field(record.config, "routing") == "learned")
    text += fmt::format("    the busiest expert had {:.2f} times the mean load\n", *load);
  if (const auto error = record.prediction->step_error.number()) {
    text += fmt::format("    predicted for {}: {} ms a step ({:+.1f}%)\n",
                        record.prediction->hardware.text(),
                        format_figure(record.prediction->step_ms.number()), 100 * *error);
  }
  if (is_command(record) && record.status == Status::ok && record.timing == "projected")
    text += "    " + projection_line(record) + "\n";
  if (const std::string more = repeats_line(record); !more.empty()) text += "    " + more + "\n";
  for (const Text& line : *record.failure->evidence)
    text += "    | " + plain_text(line.json()) + "\n";
  if (const std::string hint = record.failure->hint.text(); !hint.empty())
    text += "    " + hint + "\n";
  return text;
}

}  // namespace parorch
