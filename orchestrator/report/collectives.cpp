#include "orchestrator/report/collectives.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "common/base/words.hpp"
#include "orchestrator/comm/sizes.hpp"
#include "orchestrator/record/table.hpp"
#include "orchestrator/report/chart.hpp"

namespace parorch::report {
namespace {

using CollectiveRuns = std::vector<const CollectiveRecord*>;
/// By size. Sibling groups, nodes and reruns share a place.
using Sizes = std::map<double, CollectiveRuns>;

/// CollectiveRecords whose times can stand side by side.
struct Job {
  std::string title;
  CollectiveRuns records;
  std::map<std::string, Sizes> curves;  ///< Of those that were timed.
};

std::string size_text(double bytes) {
  return comm::format_size(static_cast<std::int64_t>(std::clamp(bytes, 0.0, 1e18)));
}

std::string job_title(const CollectiveRecord& record) {
  const std::string nodes = record.nodes.text();
  std::string title = fmt::format("{}, {}, {} ranks", device_of(record.machine),
                                  record.backend == "cuda" ? "NCCL" : "Gloo", record.ranks.text());
  if (nodes != "1") {
    title += fmt::format(" on {} {}nodes", nodes, record.pretend_nodes == true ? "pretend " : "");
  }
  const std::string timing = record.timing.text();
  return timing.empty() ? title : title + ", timing " + timing;
}

std::string curve_name(const CollectiveRecord& record) {
  std::vector<std::string> words;
  for (const Text* part : {&record.collective, &record.op, &record.dtype, &record.group,
                           &record.algorithm, &record.protocol}) {
    const std::string word = part->text();
    if (!word.empty() && word != "flatview") words.push_back(word);
  }
  if (record.mxm == true) words.emplace_back("mxm");
  if (record.group_size.json() != record.ranks.json() && record.group != "pair")
    words.push_back("in groups of " + record.group_size.text());
  return joined(words, " ");
}

std::vector<Job> jobs_of(const CollectiveRecords& records) {
  std::map<std::string, Job> by_kind;
  for (const CollectiveRecord& record : records) {
    const std::string title = job_title(record);
    Job& job = by_kind[title + machine_kind("", record.machine)];
    job.title = title;
    job.records.push_back(&record);
    if (record.status == Status::ok && record.latency_us->median.number() > 0)
      job.curves[curve_name(record)][record.bytes.number().value_or(0)].push_back(&record);
  }
  std::vector<Job> jobs;
  for (auto& item : by_kind) jobs.push_back(std::move(item.second));
  return jobs;
}

/// Between records where there are several, and else between one's iterations.
Spread latency_us(const CollectiveRuns& records) {
  std::vector<double> values = positive_numbers(records.front()->latency_us->samples);
  if (records.size() > 1 || values.empty()) {
    values.clear();
    for (const CollectiveRecord* record : records)
      values.push_back(record->latency_us->median.number().value_or(0));
  }
  return spread_of(values);
}

std::optional<Spread> bandwidth(const CollectiveRuns& records) {
  const CollectiveRecord& first = *records.front();
  const double volume =
      first.busbw_gb_per_s.number().value_or(0) * first.latency_us->median.number().value_or(0);
  if (volume <= 0) return std::nullopt;
  const Spread us = latency_us(records);
  return Spread{volume / us.median, volume / us.high, volume / us.low, us.known};
}

std::string place_of(const CollectiveRecord& record) {
  const std::vector<std::string> hosts = hosts_of(record.machine);
  return hosts.size() > 3 ? counted(hosts.size(), "node") : joined(hosts);
}

std::vector<std::string> troubles_of(const Job& job) {
  std::map<std::string, std::string> lines;
  for (const CollectiveRecord* record : job.records) {
    const std::string hosts = place_of(*record);
    for (const auto& alarm : *record->alarms) {
      lines.emplace(hosts + alarm->kind.text() + alarm->ranks.text(),
                    "alarm: " + alarm->text.text());
    }
    if (record->status == Status::ok) continue;
    const std::string line = fmt::format("{} on {}: {}: {}", curve_name(*record), hosts,
                                         record->status.text(), record->error.text());
    lines.emplace(line, line);
  }
  std::vector<std::string> notes;
  for (const auto& item : lines) notes.push_back(item.second);
  return notes;
}

Table table_of(const Job& job) {
  Table table{
      .title = "Collectives on " + job.title,
      .columns = {"collective", "smallest", "latency us", "largest", "bus GB/s", "transport"},
      .alignment = "lrrrrl",
      .notes = troubles_of(job)};
  if (job.records.front()->timing == "shared")
    table.subtitle = "Ranks shared a GPU or cores, so these times say little of real speed.";
  for (const auto& [name, sizes] : job.curves) {
    const auto& [least, smallest] = *sizes.begin();
    const auto& [most, largest] = *sizes.rbegin();
    const std::optional<Spread> rate = bandwidth(largest);
    table.rows.push_back({name,
                          {size_text(least), least},
                          figure_cell(latency_us(smallest).median),
                          {size_text(most), most},
                          figure_cell(rate ? std::optional(rate->median) : std::nullopt),
                          largest.front()->transport.text()});
  }
  return table;
}

void add_curves(std::vector<Figure>& figures, const Job& job) {
  std::vector<Curve> rates;
  std::vector<Curve> latencies;
  for (const auto& [name, sizes] : job.curves) {
    Curve by_rate{name};
    Curve by_latency{name};
    for (const auto& [bytes, records] : sizes) {
      const std::optional<Spread> rate = bandwidth(records);
      if (!rate || records.front()->group == "pair") continue;
      const Spread us = latency_us(records);
      const std::string tip = fmt::format("{}, {}: {} GB/s, {} us", name, size_text(bytes),
                                          format_figure(rate->median), format_figure(us.median));
      by_rate.points.push_back({bytes, *rate, tip});
      by_latency.points.push_back({bytes, us, tip});
    }
    if (by_rate.points.empty()) continue;
    rates.push_back(std::move(by_rate));
    latencies.push_back(std::move(by_latency));
  }
  for (std::size_t first = 0; first < rates.size(); first += kColours) {
    const auto some = [&](const std::vector<Curve>& all) {
      return std::vector(all.begin() + first, all.begin() + std::min(all.size(), first + kColours));
    };
    figures.push_back({"bandwidth", curve_chart({"Bus bandwidth", job.title}, Plot::linear_by_size,
                                                "message size", "GB/s", some(rates))});
    figures.push_back({"latency", curve_chart({"Latency", job.title}, Plot::log_by_size,
                                              "message size", "µs", some(latencies))});
  }
}

/// Of one run of `comm --pairs`, at one size.
std::string pair_matrix(const Caption& caption, const CollectiveRuns& records, bool as_latency) {
  constexpr int kMostRanks = 128;
  int ranks = 2;
  std::vector<Link> links;
  for (const CollectiveRecord* record : records) {
    const std::vector<Count>& members = *record->members;
    const auto is_rank = [](const Count& rank) {
      return rank.value() && *rank >= 0 && *rank < kMostRanks;
    };
    if (!record->members.is_well_formed() || members.size() != 2 ||
        !std::ranges::all_of(members, is_rank))
      continue;
    links.push_back(
        {static_cast<int>(*members[0]), static_cast<int>(*members[1]),
         record->status == Status::ok
             ? (as_latency ? record->latency_us->median : record->busbw_gb_per_s).number()
             : std::nullopt,
         !record->alarms->empty()});
    ranks = std::max({ranks, links.back().a + 1, links.back().b + 1});
  }
  return matrix_chart(caption, ranks, links);
}

void add_matrices(std::vector<Figure>& figures, const Job& job) {
  std::map<std::pair<std::string, std::string>, Sizes> runs;
  for (const CollectiveRecord* record : job.records) {
    if (record->group != "pair") continue;
    runs[{place_of(*record), record->started.text()}][record->bytes.number().value_or(0)].push_back(
        record);
  }
  for (const auto& [run, sizes] : runs) {
    const std::string subtitle =
        fmt::format("{}: {}. A link with an alarm or a failure is orange.", run.first, job.title);
    const auto& [least, smallest] = *sizes.begin();
    const auto& [most, largest] = *sizes.rbegin();
    figures.push_back(
        {"pair-bandwidth", pair_matrix({"GB/s from rank to rank, at " + size_text(most), subtitle},
                                       largest, /*as_latency=*/false)});
    figures.push_back(
        {"pair-latency", pair_matrix({"µs from rank to rank, at " + size_text(least), subtitle},
                                     smallest, /*as_latency=*/true)});
  }
}

}  // namespace

std::vector<Table> collective_tables(const CollectiveRecords& records) {
  std::vector<Table> tables;
  for (const Job& job : jobs_of(records)) tables.push_back(table_of(job));
  return tables;
}

std::vector<Figure> collective_figures(const CollectiveRecords& records) {
  std::vector<Figure> figures;
  for (const Job& job : jobs_of(records)) {
    add_curves(figures, job);
    add_matrices(figures, job);
  }
  return figures;
}

}  // namespace parorch::report
