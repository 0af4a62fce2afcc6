#include "orchestrator/record/table.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "common/base/spelling.hpp"
#include "common/base/text.hpp"
#include "common/config/keys.hpp"
#include "common/config/values.hpp"

namespace parorch {
namespace {

using Row = std::vector<std::string>;
using Block = std::vector<const Json*>;

/// At least three digits that count.
std::string figure(const std::optional<double>& value) {
  if (!value) return "-";
  return fmt::format("{:.{}f}", *value, *value >= 100 ? 1 : *value >= 1 ? 2 : 3);
}

std::string percent(const std::optional<double>& part) {
  return part ? fmt::format("{:.1f}%", 100 * *part) : "-";
}

std::string memory(const Json& record) {
  const auto gigabytes = number_field(record, "peak_gpu_mem_gb");
  return gigabytes ? format_bytes(static_cast<std::int64_t>(std::clamp(*gigabytes, 0.0, 1e9) * 1e9))
                   : "-";
}

std::optional<double> speed(const Json& record) {
  if (!has_status(record, Status::ok)) return std::nullopt;
  return number_field(record, "throughput_samples_per_sec");
}

std::string engine(const Json& record) {
  return record.contains("engine") ? text_field(record, "engine") : "parallelism-benchmark";
}

std::string model(const Json& record) {
  const std::string name = text_field(record, "model_size");
  return name.empty() ? "command" : name;
}

double global_batch(const Json& record) {
  return number_field(record, "config.global_batch")
      .value_or(number_field(record, "batch_size").value_or(0) *
                number_field(record, "num_gpus").value_or(0));
}

/// Over fresh groups, kinds of step and copies, where there were several.
std::string details(const Json& record) {
  Row parts;
  if (const std::size_t count = field(record, "repeats.samples").size(); count > 1) {
    parts.push_back(fmt::format("best of {} {}, spread {}", count,
                                figure(number_field(record, "repeats.best")),
                                percent(number_field(record, "repeats.spread"))));
  }
  if (const auto stall_ms = number_field(record, "zenflow.stall_ms")) {
    parts.push_back(fmt::format("accumulation steps {} ms, update steps {} ms, stall {} ms",
                                figure(number_field(record, "zenflow.accumulate_ms")),
                                figure(number_field(record, "zenflow.update_ms")),
                                figure(stall_ms)));
  }
  if (const auto ratio = number_field(record, "concurrency.ratio")) {
    parts.push_back(fmt::format(
        "{} copies together {} samples/s, {:.2f}x one copy", text_field(record, "config.copies"),
        figure(number_field(record, "concurrency.joint_samples_per_sec")), *ratio));
  }
  return joined(parts, "; ");
}

std::string heading(const Json& record) {
  Row parts = {model(record)};
  if (const std::string name = machine_name(record); !name.empty()) parts.front() += " on " + name;
  if (!field(record, "batch_size").is_null())
    parts.push_back(fmt::format("global batch {}", global_batch(record)));
  if (!field(record, "seq_len").is_null()) parts.push_back("seq " + text_field(record, "seq_len"));
  if (const std::string timing = text_field(record, "timing"); !timing.empty())
    parts.push_back("timing " + timing);
  if (is_approximate(record)) parts.emplace_back("ZenFlow (not exact AdamW)");
  return joined(parts);
}

std::vector<Block> blocks_of(const Records& records) {
  std::vector<Block> blocks;
  std::map<std::string, std::size_t> places;
  // An invalid record has no machine, so it joins the first block of its work.
  for (const bool invalid : {false, true}) {
    for (const Json& record : records) {
      if (is_comm_record(record) || has_status(record, Status::invalid) != invalid) continue;
      const std::string work =
          fmt::format("{} {} {} {} {}", model(record), text_field(record, "config.model"),
                      global_batch(record), text_field(record, "seq_len"), is_approximate(record));
      const std::string key =
          invalid ? work : work + machine_kind(record) + text_field(record, "timing");
      const std::size_t place = places.emplace(key, blocks.size()).first->second;
      places.emplace(work, place);
      if (place == blocks.size()) blocks.emplace_back();
      blocks[place].push_back(&record);
    }
  }
  return blocks;
}

bool varies(const Records& configs, const std::string& name) {
  return std::ranges::any_of(configs, [&](const Json& config) {
    return field(config, name) != field(configs.front(), name);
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

Row layout_names(const Block& block) {
  Records configs;
  for (const Json* record : block) configs.push_back(field(*record, "config"));
  Row names = distinguishing_keys(configs);
  const bool all_ours =
      std::ranges::all_of(block, [](const Json* record) { return engine(*record) == "parorch"; });
  for (std::size_t i = 0; i < block.size(); ++i) {
    std::string name = text_field(*block[i], "strategy");
    if (!all_ours) name += " (" + engine(*block[i]) + ")";
    names[i] = names[i].empty() ? name : name + " " + names[i];
  }
  return names;
}

/// Empty unless some measured record has a prediction.
std::string planner_errors(const Block& block) {
  double sum = 0;
  double worst = 0;
  int count = 0;
  for (const Json* record : block) {
    const auto error = number_field(*record, "prediction.step_error");
    if (!error) continue;
    sum += std::abs(*error);
    worst = std::max(worst, std::abs(*error));
    ++count;
  }
  if (count == 0) return "";
  return fmt::format("  plan's step times were off by {} on average, {} at worst\n",
                     percent(sum / count), percent(worst));
}

std::string format_block(Block block) {
  std::ranges::stable_sort(block, std::greater(),
                           [](const Json* record) { return speed(*record); });
  const Row names = layout_names(block);
  const auto best = speed(*block.front());
  std::vector<Row> rows = {
      {"layout", "status", "samples/s", "of best", "step ms", "MFU", "memory"}};
  std::string remarks;
  for (std::size_t i = 0; i < block.size(); ++i) {
    const Json& record = *block[i];
    const auto rate = speed(record);
    rows.push_back({names[i], text_field(record, "status"), figure(rate),
                    rate && best ? percent(*rate / *best) : "-",
                    figure(number_field(record, "step_ms.median")),
                    percent(number_field(record, "mfu")), memory(record)});
    const std::string remark =
        has_status(record, Status::ok) ? details(record) : text_field(record, "error");
    if (!remark.empty()) remarks += fmt::format("  {}: {}\n", names[i], remark);
  }
  if (best) {
    const bool shared = field(*block.front(), "timing") == "shared";
    remarks += fmt::format("  fastest: {}{}\n", names.front(),
                           shared ? " (on shared devices, which says little of real speed)" : "");
  }
  remarks += planner_errors(block);
  return heading(*block.front()) + "\n" + format_columns(rows, "llrrrrr") + remarks;
}

}  // namespace

std::string format_columns(const std::vector<Row>& rows, std::string_view alignment) {
  std::vector<std::size_t> widths(alignment.size());
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string gap(widths[i] - row[i].size(), ' ');
      text.append("  ").append(alignment[i] == 'r' ? gap + row[i] : row[i] + gap);
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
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

std::string outcome_line(const Json& record) {
  const std::string status = text_field(record, "status");
  if (!has_status(record, Status::ok)) return status + "  " + text_field(record, "error");
  Row parts;
  if (speed(record)) parts.push_back(figure(speed(record)) + " samples/s");
  if (const auto ms = number_field(record, "step_ms.median"))
    parts.push_back(figure(ms) + " ms a step");
  if (const std::string timing = text_field(record, "timing");
      !parts.empty() && (timing == "shared" || timing == "projected"))
    parts.back() += " (" + timing + ")";
  if (const auto mfu = number_field(record, "mfu")) parts.push_back("MFU " + percent(mfu));
  if (number_field(record, "peak_gpu_mem_gb")) parts.push_back(memory(record));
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
                        figure(number_field(record, "prediction.step_ms")), 100 * *error);
  }
  if (const std::string more = details(record); !more.empty()) text += "    " + more + "\n";
  for (const Json& line : field(record, "failure.evidence"))
    text += "    | " + plain_text(line) + "\n";
  if (const std::string hint = text_field(record, "failure.hint"); !hint.empty())
    text += "    " + hint + "\n";
  return text;
}

std::string format_table(const Records& records) {
  Row blocks;
  for (const Block& block : blocks_of(records)) blocks.push_back(format_block(block));
  return joined(blocks, "\n");
}

}  // namespace parorch
