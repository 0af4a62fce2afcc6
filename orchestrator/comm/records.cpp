#include "orchestrator/comm/records.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>

#include "common/base/text.hpp"
#include "common/base/words.hpp"
#include "orchestrator/comm/transport.hpp"
#include "orchestrator/record/record.hpp"
#include "orchestrator/record/record_json.hpp"

namespace parorch::comm {
namespace {

std::vector<Ranks> groups_of(const Task& task, const Case& test) {
  return test.pair.empty() ? task.benchmark.groups : std::vector<Ranks>{test.pair};
}

CollectiveRecord blank(const Task& task, const Case& test, const Ranks& members) {
  const auto size = static_cast<int>(members.size());
  const auto if_set = [](bool set, std::string_view text) {
    return set ? std::string(text) : Text();
  };
  const bool has_data = test.collective != Collective::barrier;
  CollectiveRecord record{.task = task.name,
                          .collective = std::string(name_of(test.collective)),
                          .op = if_set(reduces(test.collective), name_of(test.reduction)),
                          .dtype = if_set(has_data, name_of(test.element)),
                          .bytes = has_data ? test.count * size_of(test.element) : 0,
                          .total_bytes = total_bytes(test, size),
                          .group = test.pair.empty() ? task.group : "pair",
                          .group_size = size,
                          .members = std::vector<Count>(members.begin(), members.end()),
                          .ranks = task.config.ranks,
                          .nodes = task.nodes.value,
                          .pretend_nodes = task.pretend_nodes,
                          .backend = task.backend.value,
                          .algorithm = if_set(!task.algorithm.empty(), task.algorithm),
                          .protocol = if_set(!task.protocol.empty(), task.protocol),
                          .mxm = task.benchmark.matmul,
                          .calls_per_step = test.calls_per_step > 0 ? test.calls_per_step : Count(),
                          .schema = 1,
                          .notes = list_of_values(task.notes)};
  record.id = collective_id(record);
  return record;
}

/// By rank, and then by the peer's rank.
std::vector<Transports> transports_of(const Task& task, const GroupOutcome& outcome,
                                      const std::filesystem::path& logs) {
  std::vector<Transports> all(task.config.ranks);
  for (const Ranks& group : task.benchmark.groups) {
    for (int own = 0; own < std::ssize(group); ++own) {
      const int rank = group[own];
      const Json& nvlink = field(outcome.ranks.at(rank).figures, "nvlink");
      const auto over_nvlink = [&](int peer) {
        return peer >= 0 && peer < std::ssize(group) &&
               std::count(nvlink.begin(), nvlink.end(), task.benchmark.devices[group[peer]]) > 0;
      };
      std::ifstream log(logs / fmt::format("rank{}.log", rank));
      for (const auto& [peer, ways] : read_transports(log, own, over_nvlink)) {
        if (peer >= 0 && peer < std::ssize(group)) all[rank][group[peer]] = ways;
      }
    }
  }
  return all;
}

Text transport_among(const Task& task, const std::vector<Transports>& all, const Ranks& members) {
  std::set<std::string> used;
  if (task.config.backend == BackendKind::cpu && members.size() > 1) used.insert("sockets");
  for (const int rank : members) {
    for (const auto& [peer, ways] : all[rank]) {
      if (std::ranges::binary_search(members, peer)) used.insert(ways.begin(), ways.end());
    }
  }
  return used.empty() ? Text() : joined({used.begin(), used.end()});
}

void add_times(CollectiveRecord& record, const Case& test,
               const std::vector<const Json*>& figures) {
  std::vector<double> slowest;
  for (const Json* figure : figures) {
    const std::vector<double> us = figure->at("us");
    slowest.resize(us.size());
    for (std::size_t i = 0; i < us.size(); ++i) slowest[i] = std::max(slowest[i], us[i]);
    record.rank_latency_us.edit().emplace_back(quantile(us, 0.5));
  }
  const double median_us = quantile(slowest, 0.5);
  record.latency_us = recorded::Latency{.median = median_us,
                                        .min = quantile(slowest, 0),
                                        .max = quantile(slowest, 1),
                                        .p99 = quantile(slowest, 0.99),
                                        .samples = list_of_values(slowest)};
  if (test.collective == Collective::barrier || median_us <= 0) return;
  const double gb_per_s = static_cast<double>(*record.total_bytes) / median_us / 1e3;
  record.algbw_gb_per_s = gb_per_s;
  record.busbw_gb_per_s =
      gb_per_s * bus_factor(test.collective, static_cast<int>(*record.group_size));
}

void add_outcome(CollectiveRecord& record, const Task& task, std::size_t index,
                 const Ranks& members, const GroupOutcome& outcome) {
  const auto end_as = [&](Status status, const std::string& error) {
    record.status = status;
    record.error = error;
  };
  std::vector<const Json*> figures;
  for (const int rank : members) {
    const Json& reported = outcome.ranks.at(rank).figures;
    const Json& figure = field(reported, case_figure(index));
    const std::string refusal = text_field(figure.is_null() ? reported : figure, "refused");
    if (!refusal.empty()) return end_as(Status::invalid, refusal);
    if (!figure.is_null()) figures.push_back(&figure);
  }
  if (figures.size() < members.size()) {
    end_as(Status::crash, "its ranks ended without reporting it");
    if (outcome.status == Status::ok) return;
    record.status = outcome.status;
    if (!outcome.error.empty()) record.error = outcome.error;
    record.failure = failure_of(outcome);
    return;
  }
  record.status = Status::ok;
  add_times(record, task.benchmark.cases[index], figures);
  if (task.benchmark.verify) record.verified = true;
  for (std::size_t i = 0; i < members.size(); ++i) {
    const std::string wrong = text_field(*figures[i], "wrong");
    if (wrong.empty()) continue;
    record.verified = false;
    return end_as(Status::nccl_crash,
                  fmt::format("wrong result on rank {}: {}", members[i], wrong));
  }
}

}  // namespace

std::string collective_id(const CollectiveRecord& record) {
  Json identity = record_json(record);
  identity.erase(identity.find("id"), identity.end());
  return hash_text(json_text(identity));
}

Ranks member_ranks(const CollectiveRecord& record) {
  Ranks ranks;
  for (const Count& rank : *record.members) ranks.push_back(static_cast<int>(*rank));
  return ranks;
}

CollectiveRecords list_records(const Task& task) {
  CollectiveRecords records;
  for (const Case& test : task.benchmark.cases) {
    for (const Ranks& members : groups_of(task, test))
      records.push_back(blank(task, test, members));
  }
  return records;
}

CollectiveRecords measured_records(const Task& task, const GroupOutcome& outcome,
                                   const std::filesystem::path& logs) {
  const std::vector<Transports> transports = transports_of(task, outcome, logs);
  CollectiveRecords records;
  for (std::size_t index = 0; index < task.benchmark.cases.size(); ++index) {
    const Case& test = task.benchmark.cases[index];
    for (const Ranks& members : groups_of(task, test)) {
      CollectiveRecord& record = records.emplace_back(blank(task, test, members));
      add_outcome(record, task, index, members, outcome);
      record.transport = transport_among(task, transports, members);
      record.alarms = std::vector<Field<recorded::RankAlarm>>();
    }
  }
  return records;
}

}  // namespace parorch::comm
