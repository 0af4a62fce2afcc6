#include "orchestrator/report/tables.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <set>

#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "orchestrator/record/table.hpp"
#include "orchestrator/report/breakdown.hpp"

namespace parorch::report {
namespace {

using Row = std::vector<Cell>;

/// Empty unless some measured record has a prediction.
std::string planner_errors(const Block& block) {
  double sum = 0;
  double worst = 0;
  int count = 0;
  for (const Entry& entry : block.entries) {
    const auto error = entry.record().prediction->step_error.number();
    if (!error) continue;
    sum += std::abs(*error);
    worst = std::max(worst, std::abs(*error));
    ++count;
  }
  if (count == 0) return "";
  return fmt::format("plan's step times were off by {} on average, {} at worst",
                     format_percent(sum / count), format_percent(worst));
}

Cell speed_cell(const std::optional<Spread>& speed) {
  return figure_cell(speed ? std::optional(speed->median) : std::nullopt);
}

Cell samples_cell(const Block& block, const Entry& entry) {
  return speed_cell(block.rate == Rate::samples ? entry.speed : std::nullopt);
}

/// Empty where it goes without saying.
std::string ranked_by(const Block& block) {
  if (!block.has_speed() || !is_command(block.entries.front().record())) return "";
  if (block.rate == Rate::samples) return "ranked by " + block.headline_unit;
  return "ranked by step time, which is fair only if all take the same batch; to rank by "
         "throughput, give batch, or vary it and pass the script {batch}";
}

std::string accumulation_remark(const Entry& entry) {
  const auto ratio = entry.ratio_if_accumulated();
  if (!ratio) return "";
  return fmt::format(
      "it ran {} backward passes in a step. If each took the size that it was given, its speed is "
      "{} of best; to settle that, pass it {{micro_batch}} and {{microbatches}}",
      plain_text(field(entry.record().figures, "backward_passes")[0]), format_percent(ratio));
}

/// Of an array by rank.
std::optional<double> largest(const OpenList& ranks, std::string_view path) {
  std::optional<double> most;
  for (const Json& rank : *ranks) most = std::max(most, number_field(rank, path));
  return most;
}

/// A table for each ranking group in which `cells_of` gives a row for some entry.
template <class CellsOf>
void add_tables(std::vector<Table>& tables, const std::vector<RankingGroup>& groups,
                const char* title, const std::vector<std::string>& columns, CellsOf cells_of) {
  for (const RankingGroup& group : groups) {
    Table table{.title = fmt::format("{} on {}", title, group.title()),
                .subtitle = group.caveat,
                .columns = {"model", "layout"},
                .alignment = "ll" + std::string(columns.size(), 'r')};
    table.columns.insert(table.columns.end(), columns.begin(), columns.end());
    std::map<std::string, int> blocks_by_model;
    for (const Block& block : group.blocks) ++blocks_by_model[block.model];
    for (const Block& block : group.blocks) {
      const bool has_namesake = blocks_by_model[block.model] > 1;
      for (const Entry& entry : block.entries) {
        Row row = entry.speed ? cells_of(block, entry) : Row();
        if (row.empty()) continue;
        row.insert(row.begin(),
                   {block.model + (has_namesake ? ", " + block.work : ""), entry.name});
        table.rows.push_back(std::move(row));
      }
    }
    if (table.rows.empty()) continue;
    table.drop_empty_columns();
    tables.push_back(std::move(table));
  }
}

Row offload_cells(const Block& block, const Entry& entry) {
  const TrainingRecord& record = entry.record();
  if (!block.offloads || !record.zenflow.is_null()) return {};
  return {samples_cell(block, entry), figure_cell(record.step_ms->median.number()),
          gigabytes_cell(peak_memory_gb(record)),
          gigabytes_cell(largest(record.offload, "host_gb")),
          figure_cell(largest(record.offload, "adamw_gb_per_s"))};
}

Row zenflow_cells(const Block& /*block*/, const Entry& entry) {
  const TrainingRecord& record = entry.record();
  if (record.zenflow.is_null()) return {};
  return {figure_cell(record.step_ms->median.number()),
          figure_cell(record.zenflow->accumulate_ms.number()),
          figure_cell(record.zenflow->update_ms.number()),
          figure_cell(record.zenflow->stall_ms.number()),
          gigabytes_cell(largest(record.offload, "host_gb"))};
}

Row concurrency_cells(const Block& /*block*/, const Entry& entry) {
  const TrainingRecord& record = entry.record();
  const auto ratio = record.concurrency->ratio.number();
  if (!ratio) return {};
  return {{text_field(record.config, "copies"), number_field(record.config, "copies")},
          figure_cell(record.concurrency->one_copy_samples_per_sec.number()),
          figure_cell(record.concurrency->joint_samples_per_sec.number()),
          {fmt::format("{:.2f}x", *ratio), ratio}};
}

Row finetune_cells(const Block& /*block*/, const Entry& entry) {
  const TrainingRecord& record = entry.record();
  if (record.finetune.is_null()) return {};
  std::vector<Json> losses = *record.finetune->held_out;
  if (losses.empty()) losses.emplace_back();
  const auto loss_cell = [](const Json& point) -> Cell {
    const auto loss = number_field(point, "loss");
    return {loss ? fmt::format("{:.4f}", *loss) : "-", loss};
  };
  return {figure_cell(record.finetune->epochs.number()), loss_cell(losses.front()),
          loss_cell(losses.back()), figure_cell(record.tokens_per_sec.number())};
}

}  // namespace

Table entry_table(const std::string& rank_unit) {
  return {.columns = {"layout", "status", rank_unit, "MFU", "samples/s", "of best", "spread",
                      "step ms", "memory"},
          .alignment = "llrrrrrrr"};
}

Row entry_cells(const Block& block, const Entry& entry) {
  const TrainingRecord& record = entry.record();
  const Spread ratio = entry.ratio.value_or(Spread());
  return {
      entry.name,
      entry.outcome() + (entry.tie ? ", tie" : "") +
          (entry.ratio_if_accumulated() ? ", see note" : ""),
      figure_cell(block.tokens_per_rank(entry)),
      percent_cell(record.mfu.number()),
      samples_cell(block, entry),
      percent_cell(entry.ratio ? std::optional(ratio.median) : std::nullopt),
      ratio.known ? Cell("±" + format_percent(ratio.half_width()), ratio.half_width()) : Cell("-"),
      figure_cell(record.step_ms->median.number()),
      gigabytes_cell(peak_memory_gb(record))};
}

Table block_table(const RankingGroup& group, const Block& block) {
  Table table = entry_table(block.rank_unit);
  constexpr std::size_t kRankSpeedColumn = 2;
  constexpr std::size_t kSpeedColumn = 4;
  table.columns[kSpeedColumn] = block.unit;
  table.title = block.model;
  table.subtitle = block.settings;
  if (!group.machine.empty()) table.title += " on " + group.title();
  if (!block.work.empty()) table.title += ", " + block.work;
  for (const Entry& entry : block.entries) {
    const TrainingRecord& record = entry.record();
    table.rows.emplace_back(entry_cells(block, entry))[kSpeedColumn] =
        speed_cell(block.shown_speed(entry));
    std::vector<std::string> remarks = {
        record.status == Status::ok ? repeats_line(record) : record.error.text(),
        accumulation_remark(entry)};
    if (entry.records.size() > 1) {
      remarks.push_back(fmt::format("{} on {}", counted(entry.records.size(), "run"),
                                    counted(entry.hosts().size(), "host")));
    }
    std::erase(remarks, "");
    if (!remarks.empty()) table.notes.push_back(entry.name + ": " + joined(remarks, "; "));
  }
  // One speed is enough, and fits the terminal, unless the layouts differ in their ranks.
  if (block.headline_unit == block.rank_unit) {
    table.drop_column(kSpeedColumn);
  } else if (!block.tokens_per_rank(block.entries.front())) {
    table.drop_column(kRankSpeedColumn);
  }
  const auto is_script_without_mfu = [](const Entry& entry) {
    return is_command(entry.record()) && !entry.record().mfu.number();
  };
  if (std::ranges::all_of(block.entries, is_script_without_mfu))
    table.drop_column(std::ranges::find(table.columns, "MFU") - table.columns.begin());
  for (const std::string& note : {ranked_by(block), planner_errors(block), group.caveat}) {
    if (!note.empty()) table.notes.push_back(note);
  }
  if (const Entry* winner = block.winner()) {
    table.notes.push_back(fmt::format("fastest: {}, {}", winner->name, block.margin()));
    if (const std::string why = why_fastest(block); !why.empty()) table.notes.push_back(why);
    table.command = command_of(*winner);
  } else if (block.has_speed()) {
    table.notes.push_back("no winner is certain: " + block.margin());
  }
  return table;
}

std::vector<Table> batch_size_tables(const RankingGroup& group) {
  using Job = std::array<std::string, 3>;  // Model, seq and ranks.
  std::map<Job, std::vector<const Block*>> by_job;
  std::map<Job, std::vector<std::string>> left_out;
  for (const Block& block : group.blocks) {
    if (!block.has_speed() || block.rate != Rate::samples) continue;
    const TrainingRecord& record = block.entries.front().record();
    const Job job = {block.model, record.seq_len.text(), record.num_gpus.text()};
    if (const Entry* winner = block.winner(); winner == nullptr || winner->ratio_if_accumulated()) {
      left_out[job].push_back(fmt::format(
          "global batch {} is left out, because its script may have done more than that in a step",
          global_batch(record)));
    } else {
      by_job[job].push_back(&block);
    }
  }
  const auto speed_of = [](const Block* block) {
    return block->winner()->speed.value_or(Spread()).median;
  };
  std::vector<Table> tables;
  for (auto& [key, blocks] : by_job) {
    if (blocks.size() < 2) continue;
    std::ranges::stable_sort(blocks, std::greater(), speed_of);
    const auto& [model, seq, ranks] = key;
    Table table{.title = fmt::format("{}{}: the best layout for each batch size", model,
                                     seq.empty() ? "" : ", seq " + seq),
                .subtitle = fmt::format("{}, ranks {}", group.title(), ranks),
                .columns = {"global batch", "layout", "samples/s", "of best", "memory"},
                .alignment = "rlrrr"};
    table.notes = left_out[key];
    for (const Block* block : blocks) {
      const Entry& winner = *block->winner();
      const TrainingRecord& record = winner.record();
      table.rows.push_back({{fmt::format("{}", global_batch(record)), global_batch(record)},
                            winner.name,
                            speed_cell(winner.speed),
                            percent_cell(speed_of(block) / speed_of(blocks.front())),
                            gigabytes_cell(peak_memory_gb(record))});
    }
    tables.push_back(std::move(table));
  }
  return tables;
}

std::vector<Table> feature_tables(const std::vector<RankingGroup>& groups) {
  std::vector<Table> tables;
  add_tables(tables, groups, "Offload",
             {"samples/s", "step ms", "device", "host", "host AdamW GB/s"}, offload_cells);
  add_tables(tables, groups, "Offload",
             {"mean step ms", "accumulate ms", "update ms", "stall ms", "host"}, zenflow_cells);
  add_tables(tables, groups, "Copies at once",
             {"copies", "samples/s alone", "samples/s together", "gain"}, concurrency_cells);
  add_tables(tables, groups, "Fine-tunes", {"epochs", "held-out loss before", "after", "tokens/s"},
             finetune_cells);
  return tables;
}

Table machine_table(const Records& records) {
  constexpr std::size_t kMostHosts = 4;
  std::map<std::string, std::pair<const Json*, std::set<std::string>>> kinds;
  for (const Json& record : records) {
    const std::string kind = text_field(record, "machine.kind");
    if (kind.empty()) continue;
    auto& [example, hosts] = kinds[kind];
    if (example == nullptr || has_status(record, Status::ok)) example = &record;
    for (const std::string& host : hosts_of(field(record, "machine"))) hosts.insert(host);
  }
  Table table{.title = "Machines",
              .columns = {"kind", "device", "processor", "hosts", "software"},
              .alignment = "lllll"};
  for (const auto& [kind, seen] : kinds) {
    const auto& [example, hosts] = seen;
    const Json& machine = field(*example, "machine");
    std::vector<std::string> software = {fmt::format("parorch {} (build {:.8})",
                                                     text_field(machine, "parorch.version"),
                                                     text_field(machine, "parorch.build"))};
    for (const auto& item : field(machine, "versions").items())
      software.push_back(item.key() + " " + plain_text(item.value()));
    table.rows.push_back(
        {fmt::format("{:.6}", kind),
         field(machine, "devices").empty() ? "" : device_of(machine, text_field(*example, "gpu")),
         fmt::format("{}, {} cores", text_field(machine, "cpu"), text_field(machine, "cores")),
         hosts.size() > kMostHosts ? counted(hosts.size(), "host")
                                   : joined({hosts.begin(), hosts.end()}),
         joined(software)});
  }
  table.drop_empty_columns();
  return table;
}

}  // namespace parorch::report
