#include "orchestrator/record/table.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "common/base/text.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/config/keys.hpp"

namespace parorch {
namespace {

using Row = std::vector<std::string>;

std::optional<double> speed(const Json& record) {
  if (!has_status(record, Status::ok)) return std::nullopt;
  return number_field(record, "throughput_samples_per_sec");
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

std::string projection_line(const Json& record) {
  Row parts;
  if (const auto taken = number_field(record, "device_gb"))
    parts.push_back(format_gigabytes(taken) + " with the allocator's cache, CUDA and NCCL");
  const auto ms = number_field(record, "projection.communication_ms");
  parts.push_back(
      fmt::format("{}communication modelled for {} × {}", ms ? format_figure(ms) + " ms of " : "",
                  text_field(record, "num_gpus"), text_field(record, "projection.hardware")));
  if (field(record, "pp_size") > 1)
    parts.push_back(format_figure(number_field(record, "projection.bubble_ms")) + " ms of bubble");
  return joined(parts, "; ");
}

}  // namespace

bool is_command(const Json& record) {
  const Json& command = field(record, "config.command");
  return command.is_array() && !command.empty();
}

bool chose_key(const Json& record, const std::string& name) {
  if (!is_command(record)) return true;
  if (const Json& given = field(record, "given_keys"); given.is_array())
    return std::ranges::count(given, Json(name)) > 0;
  // An older record does not say. A program that named its engine was written for parorch's keys,
  // and otherwise a key that is off its fixed default was set by someone.
  const std::string program = plain_text(field(record, "config.command").front());
  if (!program.ends_with(text_field(record, "engine"))) return true;
  const Key* key = find_key(name);
  return key == nullptr || field(record, "config." + name) != key->codec.write(Config()) ||
         json_text(field(record, "config.command")).find("{" + name + "}") != std::string::npos;
}

Json chosen_config(const Json& record) {
  Json config = field(record, "config");
  if (!is_command(record)) return config;
  for (const auto& item : config.items()) {
    const bool follows = item.key() == "global_batch" && chose_key(record, "batch");
    if (!follows && !chose_key(record, item.key())) item.value() = nullptr;
  }
  return config;
}

std::string layout_name(const Json& record) {
  const auto chosen = [&](const char* key) { return chose_key(record, key); };
  if (chosen("strategy")) return text_field(record, "strategy");
  const auto degree = [&](const char* path) {
    return static_cast<int>(std::clamp(number_field(record, path).value_or(1), 1.0, 1e9));
  };
  const std::string layout =
      chosen_layout({.tp = degree("tp_size"), .pp = degree("pp_size")}, chosen);
  Row words;
  for (const Json& word : field(record, "config.command")) words.push_back(plain_text(word));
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
  const std::set<std::string> shown = {"model",   "strategy",      "tp",
                                       "pp",      "global_batch",  "command",
                                       "timeout", "stall_timeout", "share_gpus"};
  std::vector<Row> parts(configs.size());
  for (const Key& key : config_keys()) {
    const bool follows_ranks = key.name == "batch" && !varies(configs, "global_batch");
    if (shown.contains(key.name) || follows_ranks || !varies(configs, key.name)) continue;
    const Json usual = usual_value(configs, key);
    for (std::size_t i = 0; i < configs.size(); ++i) {
      const Json& value = field(configs[i], key.name);
      const bool follows_batch = key.name == "micro_batch" && value == field(configs[i], "batch");
      if (value.is_null() || value == usual || follows_batch) continue;
      if (!value.is_object()) {
        parts[i].push_back(key.name + "=" + plain_text(value));
        continue;
      }
      for (const auto& item : value.items())
        parts[i].push_back(item.key() + "=" + plain_text(item.value()));
    }
  }
  Row texts;
  for (const Row& words : parts) texts.push_back(joined(words, " "));
  return texts;
}

std::string repeats_line(const Json& record) {
  Row parts;
  if (const std::size_t count = field(record, "repeats.samples").size(); count > 1) {
    parts.push_back(fmt::format("best of {} {}, spread {}", count,
                                format_figure(number_field(record, "repeats.best")),
                                format_percent(number_field(record, "repeats.spread"))));
  }
  if (const auto stall_ms = number_field(record, "zenflow.stall_ms")) {
    parts.push_back(fmt::format("accumulation steps {} ms, update steps {} ms, stall {} ms",
                                format_figure(number_field(record, "zenflow.accumulate_ms")),
                                format_figure(number_field(record, "zenflow.update_ms")),
                                format_figure(stall_ms)));
  }
  if (const auto ratio = number_field(record, "concurrency.ratio")) {
    parts.push_back(fmt::format(
        "{} copies together {} samples/s, {:.2f}x one copy", text_field(record, "config.copies"),
        format_figure(number_field(record, "concurrency.joint_samples_per_sec")), *ratio));
  }
  return joined(parts, "; ");
}

std::string outcome_line(const Json& record) {
  const std::string status = text_field(record, "status");
  if (!has_status(record, Status::ok)) return status + "  " + text_field(record, "error");
  Row parts;
  if (speed(record)) parts.push_back(format_figure(speed(record)) + " samples/s");
  if (const auto tokens = number_field(record, "tokens_per_sec"); tokens && is_command(record))
    parts.push_back(fmt::format("{:.0f} tokens/s", *tokens));
  if (const auto ms = number_field(record, "step_ms.median"))
    parts.push_back(format_figure(ms) + " ms a step");
  if (const std::string timing = text_field(record, "timing");
      !parts.empty() && (timing == "shared" || timing == "projected"))
    parts.back() += " (" + timing + ")";
  if (const auto mfu = number_field(record, "mfu")) parts.push_back("MFU " + format_percent(mfu));
  if (const auto peak = number_field(record, "peak_gpu_mem_gb"))
    parts.push_back(format_gigabytes(peak));
  return parts.empty() ? status : status + "  " + joined(parts);
}

std::string format_record(const Json& record) {
  std::string text = outcome_line(record) + "\n";
  const Json& losses = field(record, "loss");
  if (has_status(record, Status::ok) && !losses.empty() && losses.front().is_number() &&
      losses.back().is_number()) {
    text += fmt::format("    loss {:.4f} to {:.4f} in {} steps\n", losses.front().get<double>(),
                        losses.back().get<double>(), losses.size());
  }
  if (const auto error = number_field(record, "prediction.step_error")) {
    text += fmt::format("    predicted for {}: {} ms a step ({:+.1f}%)\n",
                        text_field(record, "prediction.hardware"),
                        format_figure(number_field(record, "prediction.step_ms")), 100 * *error);
  }
  if (is_command(record) && has_status(record, Status::ok) &&
      field(record, "timing") == "projected")
    text += "    " + projection_line(record) + "\n";
  if (const std::string more = repeats_line(record); !more.empty()) text += "    " + more + "\n";
  for (const Json& line : field(record, "failure.evidence"))
    text += "    | " + plain_text(line) + "\n";
  if (const std::string hint = text_field(record, "failure.hint"); !hint.empty())
    text += "    " + hint + "\n";
  return text;
}

}  // namespace parorch
