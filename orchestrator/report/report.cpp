#include "orchestrator/report/report.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "common/base/terminal.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "orchestrator/record/record_json.hpp"
#include "orchestrator/record/secrets.hpp"
#include "orchestrator/record/table.hpp"
#include "orchestrator/report/breakdown.hpp"
#include "orchestrator/report/collectives.hpp"
#include "orchestrator/report/loss.hpp"
#include "orchestrator/report/tables.hpp"

namespace parorch::report {
namespace {

Records shown_records(Records records) {
  for (Json& record : records) {
    if (const auto config = record.find("config"); config != record.end())
      *config = without_secrets(std::move(*config));
  }
  return records;
}

bool is_training_record(const Json& record) {
  return !is_comm_record(record) && !is_node_record(record);
}

Records those_of(const Records& records, bool (*is_of_kind)(const Json&)) {
  Records some;
  std::ranges::copy_if(records, std::back_inserter(some), is_of_kind);
  return some;
}

std::vector<Table> tables_of(const Report& report) {
  std::vector<Table> tables;
  for (const RankingGroup& group : report.groups) {
    for (const Block& block : group.blocks) tables.push_back(block_table(group, block));
    std::ranges::move(batch_size_tables(group), std::back_inserter(tables));
  }
  std::ranges::move(feature_tables(report.groups), std::back_inserter(tables));
  std::ranges::move(collective_tables(report.collectives), std::back_inserter(tables));
  if (report.nodes.nodes > 0)
    tables.insert(tables.end(), {report.nodes.details, report.nodes.summary});
  return tables;
}

void add_spread(Json& row, const std::string& name, const std::optional<Spread>& spread) {
  row[name] = spread ? Json(spread->median) : Json();
  row[name + "_low"] = spread && spread->known ? Json(spread->low) : Json();
  row[name + "_high"] = spread && spread->known ? Json(spread->high) : Json();
}

Json block_json(const RankingGroup& group, const Block& block) {
  const TrainingRecord& first = block.entries.front().record();
  return {{"model", block.model},
          {"machine", group.machine},
          {"timing", group.timing.empty() ? Json() : Json(group.timing)},
          {"zenflow", group.zenflow},
          {"global_batch", first.batch_size.is_null()
                               ? Json()
                               : Json(std::llround(std::min(global_batch(first), 1e15)))},
          {"seq", first.seq_len.json()}};
}

Json entry_json(const Block& block, const Entry& entry) {
  const TrainingRecord& record = entry.record();
  const std::optional<double> peak = peak_memory_gb(record);
  Json row = {{"layout", entry.name},
              {"engine", engine_of(record)},
              {"outcome", entry.outcome()},
              {"winner", &entry == block.winner()},
              {"tie", entry.tie}};
  add_spread(row, "samples_per_sec", block.rate == Rate::samples ? entry.speed : std::nullopt);
  add_spread(row, "ratio", entry.ratio);
  row.update(Json{{"status", record.status.json()},
                  {"strategy", record.strategy.json()},
                  {"ranks", record.num_gpus.json()},
                  {"recompute", field(record.config, "recompute")},
                  {"dtype", field(record.config, "dtype")},
                  {"offload", field(record.config, "offload")},
                  {"tokens_per_sec", record.tokens_per_sec.json()},
                  {"step_ms", record.step_ms->median.json()},
                  {"predicted_step_ms", record.prediction->step_ms.json()},
                  {"mfu", record.mfu.json()},
                  {"peak_gpu_mem_gb", peak ? Json(*peak) : Json()},
                  {"device_gb", record.device_gb.json()},
                  {"error", record.error.json()},
                  {"hint", record.failure->hint.json()},
                  {"id", record.id.json()}});
  row["runs"] = entry.records.size();
  row["hosts"] = joined(entry.hosts(), " ");
  const std::string command = command_of(entry);
  row["command"] = command.empty() ? Json() : Json(command);
  row["ranked_by"] = block.rate == Rate::steps  ? "step_ms"
                     : block.unit == "tokens/s" ? "tokens_per_sec"
                                                : "samples_per_sec";
  const std::optional<double> per_rank = block.tokens_per_rank(entry);
  row["tokens_per_sec_per_rank"] = per_rank ? Json(*per_rank) : Json();
  for (const char* key : {"strategy", "recompute", "dtype", "offload"}) {
    if (!chose_key(record, key)) row[key] = nullptr;
  }
  return row;
}

Json collective_rows(const CollectiveRecords& records) {
  // Records are merged in the order of their ids, which are hashes.
  std::vector<const CollectiveRecord*> sorted;
  for (const CollectiveRecord& record : records) sorted.push_back(&record);
  std::ranges::stable_sort(sorted, {}, [](const CollectiveRecord* record) {
    return std::tie(*record->logs, *record->collective, *record->bytes);
  });
  Json rows = Json::array();
  for (const CollectiveRecord* each : sorted) {
    const CollectiveRecord& record = *each;
    rows.push_back({{"machine", device_of(record.machine)},
                    {"timing", record.timing.json()},
                    {"collective", record.collective.json()},
                    {"op", record.op.json()},
                    {"dtype", record.dtype.json()},
                    {"bytes", record.bytes.json()},
                    {"group", record.group.json()},
                    {"members", record.members.json()},
                    {"ranks", record.ranks.json()},
                    {"status", record.status.json()},
                    {"algbw_gb_per_s", record.algbw_gb_per_s.json()},
                    {"busbw_gb_per_s", record.busbw_gb_per_s.json()},
                    {"transport", record.transport.json()},
                    {"error", record.error.json()},
                    {"latency_us", record.latency_us->median.json()},
                    {"p99_us", record.latency_us->p99.json()},
                    {"hosts", joined(hosts_of(record.machine), " ")}});
  }
  return rows;
}

Json finding_rows(const NodeReview& review) {
  Json rows = Json::array();
  for (const Finding& finding : review.findings) {
    rows.push_back({{"node", finding.node},
                    {"gpu", finding.gpu.empty() ? Json() : Json(finding.gpu)},
                    {"kind", finding.kind},
                    {"ratio", finding.ratio ? Json(*finding.ratio) : Json()},
                    {"text", finding.text}});
  }
  return rows;
}

Json reading_rows(const NodeRecords& records) {
  Json rows = Json::array();
  for (const NodeRecord& record : records) {
    Json node = {{"machine", device_of(record.machine)}, {"node", record.node.json()},
                 {"check", record.check.json()},         {"started", record.started.json()},
                 {"status", record.status.json()},       {"error", record.error.json()}};
    if (record.readings->empty()) rows.push_back(node);
    for (const auto& reading : *record.readings) {
      node.update(Json{{"gpu", reading->gpu.json()},
                       {"reading", reading->name.json()},
                       {"value", reading->value.json()},
                       {"unit", reading->unit.json()}});
      rows.push_back(node);
    }
  }
  return rows;
}

std::string csv_cell(const Json& value) {
  if (value.is_null()) return "";
  std::string text = value.is_string() ? value.get<std::string>() : json_text(value);
  if (value.is_number() || value.is_boolean()) return text;
  text = printable(text);
  // A spreadsheet would run it as a formula.
  if (const std::size_t first = text.find_first_not_of(' ');
      first != std::string::npos && std::string_view("=+-@").find(text[first]) != std::string::npos)
    text.insert(0, 1, '\'');
  if (text.find_first_of(",;\"") == std::string::npos) return text;
  std::string quoted = "\"";
  for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
  return quoted + "\"";
}

}  // namespace

Report::Report(std::string name, Records all, double threshold, std::vector<Tune> trials)
    : title(std::move(name)),
      records(shown_records(std::move(all))),
      training(training_records(those_of(records, is_training_record))),
      collectives(collective_records(those_of(records, is_comm_record))),
      node_checks(node_records(those_of(records, is_node_record))),
      groups(rank(training)),
      nodes(review_nodes(node_checks, threshold)),
      tunes(std::move(trials)) {}

std::string terminal_text(const Report& report) {
  const std::vector<Table> tables = tables_of(report);
  std::vector<std::string> parts;
  parts.reserve(tables.size() + 1);
  for (const Table& table : tables) parts.push_back(terminal_text(table));
  if (const std::string legend = legend_of(tables).terminal_text(); !legend.empty())
    parts.push_back(legend);
  return joined(parts, "\n");
}

std::string markdown_text(const Report& report) {
  const std::vector<Table> tables = tables_of(report);
  std::string text;
  for (const Table& table : tables) text += markdown_text(table);
  const std::string legend = legend_of(tables).text();
  return legend.empty() ? text : text + legend + "\n";
}

Json json_of(const Report& report) {
  Json blocks = Json::array();
  for (const RankingGroup& group : report.groups) {
    for (const Block& block : group.blocks) {
      Json json = block_json(group, block);
      json["winner"] = block.winner() != nullptr ? Json(block.winner()->name) : Json();
      const std::string why = why_fastest(block);
      json["why"] = why.empty() ? Json() : Json(why);
      for (const Entry& entry : block.entries) json["layouts"].push_back(entry_json(block, entry));
      blocks.push_back(std::move(json));
    }
  }
  return {{"report_schema", 1},
          {"rankings", std::move(blocks)},
          {"collectives", collective_rows(report.collectives)},
          {"readings", reading_rows(report.node_checks)},
          {"findings", finding_rows(report.nodes)}};
}

std::string csv_text(const Report& report) {
  Records rows;
  Json columns = Json::object();
  const auto add = [&](const char* kind, const Json& fields) {
    Json& row = rows.emplace_back(Json{{"record", kind}});
    row.update(fields);
    columns.update(row);
  };
  for (const RankingGroup& group : report.groups) {
    for (const Block& block : group.blocks) {
      for (const Entry& entry : block.entries) {
        Json fields = block_json(group, block);
        fields.update(entry_json(block, entry));
        add("training", fields);
      }
    }
  }
  for (const Json& row : collective_rows(report.collectives)) add("collective", row);
  for (const Json& row : reading_rows(report.node_checks)) add("node", row);

  std::vector<std::string> names;
  for (const auto& item : columns.items()) names.push_back(item.key());
  std::string text = joined(names, ",") + "\n";
  for (const Json& row : rows) {
    for (const std::string& name : names)
      text += csv_cell(field(row, name)) + (&name == &names.back() ? "\n" : ",");
  }
  return text;
}

std::vector<Figure> figures_of(const Report& report) {
  std::vector<Figure> figures = report.nodes.figures;
  for (const View& view : views_of(report.groups))
    std::ranges::move(figures_of(view), std::back_inserter(figures));
  std::ranges::move(trial_figures(report.tunes, report.groups), std::back_inserter(figures));
  std::ranges::move(loss_figures(report.groups), std::back_inserter(figures));
  std::ranges::move(collective_figures(report.collectives), std::back_inserter(figures));
  std::map<std::string, int> uses;
  for (Figure& figure : figures) {
    if (const int use = ++uses[figure.name]; use > 1) figure.name += fmt::format("-{}", use);
  }
  return figures;
}

}  // namespace parorch::report
