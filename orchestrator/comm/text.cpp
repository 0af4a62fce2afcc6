#include "orchestrator/comm/text.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "common/base/terminal.hpp"
#include "common/base/words.hpp"
#include "orchestrator/comm/records.hpp"
#include "orchestrator/record/legend.hpp"

namespace parorch::comm {
namespace {

using Row = std::vector<std::string>;

std::string figure(const Number& number) {
  const auto value = number.number();
  if (!value) return "";
  return *value < 100 ? fmt::format("{:.3g}", *value) : fmt::format("{:.0f}", *value);
}

std::string members_of(const CollectiveRecord& record) {
  Row ranks;
  for (const Count& rank : *record.members) ranks.push_back(rank.text());
  if (ranks.size() > 4) ranks = {ranks[0], ranks[1], "..", ranks.back()};
  return joined(ranks, ",");
}

void add_once(Row& lines, const std::string& line) {
  if (std::ranges::count(lines, line) == 0) lines.push_back(line);
}

/// Without the columns in which no record has anything.
std::string table(const CollectiveRecords& records) {
  std::vector<Row> rows = {{"collective", "op", "dtype", "size", "ranks", "calls", "p50 us",
                            "p99 us", "algbw GB/s", "busbw GB/s", "status"}};
  std::string alignment = "lllrlrrrrrl";
  for (const CollectiveRecord& record : records) {
    rows.push_back({record.collective.text(), record.op.text(), record.dtype.text(),
                    record.bytes == 0 ? "" : format_size(*record.bytes), members_of(record),
                    record.calls_per_step.text(), figure(record.latency_us->median),
                    figure(record.latency_us->p99),
                    // It gives way to the calls, to keep the table narrow.
                    record.calls_per_step.is_null() ? figure(record.algbw_gb_per_s) : "",
                    figure(record.busbw_gb_per_s),
                    record.verified == true && record.status == Status::ok ? "verified"
                                                                           : record.status.text()});
  }
  for (int column = static_cast<int>(alignment.size()) - 1; column >= 0; --column) {
    if (std::any_of(rows.begin() + 1, rows.end(), [&](Row& row) { return !row[column].empty(); }))
      continue;
    for (Row& row : rows) row.erase(row.begin() + column);
    alignment.erase(column, 1);
  }
  return format_columns(rows, alignment);
}

/// A matrix that is wider than the terminal goes on below, with its first column again.
std::string in_bands(const std::vector<Row>& rows) {
  constexpr std::size_t kBandColumns = 8;
  const std::size_t columns = rows.front().size();
  std::string text;
  for (std::size_t first = 1; first < columns; first += kBandColumns) {
    std::vector<Row> band;
    for (const Row& row : rows) {
      Row& cells = band.emplace_back(Row{row.front()});
      for (std::size_t i = first; i < std::min(columns, first + kBandColumns); ++i)
        cells.push_back(row[i]);
    }
    text += format_columns(band, std::string(band.front().size(), 'r'));
  }
  return text;
}

/// Latency for the smallest size, and bandwidth for the largest.
std::string matrices(const CollectiveRecords& records) {
  std::set<std::int64_t> sizes;
  for (const CollectiveRecord& record : records) sizes.insert(*record.bytes);
  const auto ranks = static_cast<int>(*records.front().ranks);
  std::string text;
  for (const bool latency : {true, false}) {
    const std::int64_t bytes = latency ? *sizes.begin() : *sizes.rbegin();
    std::vector<Row> rows(ranks + 1, Row(ranks + 1, "-"));
    rows[0][0] = "rank";
    for (int rank = 0; rank < ranks; ++rank)
      rows[0][rank + 1] = rows[rank + 1][0] = std::to_string(rank);
    for (const CollectiveRecord& record : records) {
      if (record.bytes != bytes) continue;
      const Ranks pair = member_ranks(record);
      rows[pair[0] + 1][pair[1] + 1] = rows[pair[1] + 1][pair[0] + 1] =
          record.status != Status::ok
              ? record.status.text()
              : figure(latency ? record.latency_us->median : record.busbw_gb_per_s);
    }
    text += fmt::format("  {} at {}\n{}", latency ? "median us" : "GB/s each way",
                        format_size(bytes), in_bands(rows));
  }
  return text;
}

void add_remarks(const CollectiveRecord& record, Row& lines) {
  Row fit;
  if (const std::string us = figure(record.fit->latency_us); !us.empty())
    fit.push_back(fmt::format("latency {} us", us));
  if (const std::string rate = figure(record.fit->busbw_gb_per_s); !rate.empty())
    fit.push_back(fmt::format("bus bandwidth {} GB/s", rate));
  if (!fit.empty() && record.group != "pair") {
    if (!record.profile.is_null()) {
      fit.push_back(fmt::format(
          "against {} us and {} GB/s in the {} profile", figure(record.profile->latency_us),
          figure(record.profile->busbw_gb_per_s), record.profile->name.text()));
    }
    Row what;
    for (const Text* word : {&record.collective, &record.op, &record.dtype}) {
      if (!word->is_null()) what.push_back(word->text());
    }
    add_once(lines, fmt::format("fit of {} on ranks {}: {}", joined(what, " "), members_of(record),
                                joined(fit)));
  }
  if (record.error.is_null()) return;
  add_once(lines, record.status.text() + ": " + record.error.text());
  if (const std::string hint = record.failure->hint.text(); !hint.empty()) add_once(lines, hint);
}

}  // namespace

std::string format_task(const CollectiveRecords& records) {
  const CollectiveRecord& first = records.front();
  std::string text = fmt::format(
      "{}: {}, {} ranks on {}, {}{}\n", first.task.text(), first.group.text(), first.ranks.text(),
      counted(*first.nodes, first.pretend_nodes == true ? "pretend node" : "node"),
      first.backend == "cuda" ? "NCCL" : "Gloo",
      first.timing == "shared" ? " (timing: shared)" : "");
  const bool as_matrix = first.group == "pair" && !first.status.is_null();
  text += as_matrix ? matrices(records) : table(records);
  Row lines;
  for (const CollectiveRecord& record : records) add_remarks(record, lines);
  for (const std::string& line : lines) text += "  " + line + "\n";
  return text;
}

std::string format_verdict(const CollectiveRecords& records) {
  Row transports;
  std::map<std::string, std::string> alarms;
  std::size_t failed = 0;
  bool shared = false;
  Legend legend;
  for (const CollectiveRecord& record : records) {
    if (record.group != "pair") {
      for (const char* heading : {"p50 us", "p99 us", "busbw GB/s"}) legend.add(heading);
      legend.add(record.calls_per_step.is_null() ? "algbw GB/s" : "calls");
      if (record.verified == true) legend.add("verified");
    }
    failed += record.status == Status::ok ? 0 : 1;
    shared = shared || record.timing == "shared";
    if (!record.transport.is_null())
      add_once(transports, record.transport.text() + " (" + record.group.text() + ")");
    for (const auto& alarm : *record.alarms)
      alarms.emplace(alarm->kind.text() + alarm->ranks.text(), alarm->text.text());
  }
  Row faults;
  if (failed > 0) faults.push_back(fmt::format("{} of {} did not end ok", failed, records.size()));
  if (!alarms.empty()) faults.push_back(counted(alarms.size(), "alarm"));
  std::string text = legend.terminal_text();
  text += fmt::format("verdict: {}\n", faults.empty() ? "no alarm" : joined(faults));
  for (const auto& alarm : alarms) text += "  " + alarm.second + "\n";
  if (!transports.empty()) text += "  transport: " + joined(transports, "; ") + "\n";
  if (shared) text += "  ranks shared a GPU or cores, so the times say nothing of real speed\n";
  return text;
}

}  // namespace parorch::comm
