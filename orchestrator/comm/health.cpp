// A noisy machine must raise no alarm, so each test asks for a large factor and a large difference,
// in a figure that chance does not move.
#include "orchestrator/comm/health.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "common/base/values.hpp"
#include "orchestrator/record/fields.hpp"
#include "orchestrator/record/speed.hpp"

namespace parorch::comm {
namespace {

using Bunch = std::vector<CollectiveRecord*>;

constexpr int kFewestIterations = 5;
constexpr double kSlowFactor = 2;
/// Below this, a message's time is mostly latency on any fabric.
constexpr double kLeastBandwidthBytes = 8 << 20;

/// The least difference that is not the scheduler's: time slices are milliseconds long.
double noise_us(const CollectiveRecord& record) {
  if (record.timing == "shared") return 25'000;
  return record.backend == "cuda" ? 50 : 10'000;
}

void raise_alarm(CollectiveRecord& record, const char* kind, const Ranks& ranks,
                 const std::string& text) {
  record.alarms.edit().emplace_back(
      recorded::RankAlarm{.kind = std::string(kind),
                          .ranks = std::vector<Count>(ranks.begin(), ranks.end()),
                          .text = text});
}

std::string rank_name(int rank, const GroupOutcome& outcome) {
  return fmt::format("rank {} on {}", rank, outcome.ranks.at(rank).host);
}

std::string same_ranks(const CollectiveRecord& record) { return record.members.text() + "\n"; }

std::string same_message(const CollectiveRecord& record) {
  return record.bytes.text() + "\n" + record.transport.text() + "\n";
}

/// The timed records, bunched by collective, op, dtype and the text that `key_of` gives.
std::vector<Bunch> bunches(CollectiveRecords& records,
                           std::string (*key_of)(const CollectiveRecord&)) {
  std::map<std::string, Bunch> alike;
  for (CollectiveRecord& record : records) {
    const std::string key = fmt::format("{}\n{}\n{}\n{}", *record.collective, *record.op,
                                        *record.dtype, key_of(record));
    if (!record.latency_us.is_null() && *record.group_size > 1) alike[key].push_back(&record);
  }
  std::vector<Bunch> all;
  for (auto& item : alike) all.push_back(std::move(item.second));
  return all;
}

/// time = latency + bytes / bandwidth, by least squares on the relative error.
void fit_sizes(const Bunch& sizes) {
  double w = 0, x = 0, y = 0, xx = 0, xy = 0;
  double least = static_cast<double>(*sizes.front()->total_bytes);
  const CollectiveRecord* largest = sizes.front();
  for (const CollectiveRecord* record : sizes) {
    const double bytes = static_cast<double>(*record->total_bytes);
    const double us = std::max(*record->latency_us->median, 1e-3);
    const double weight = 1 / (us * us);
    w += weight, x += weight * bytes, y += weight * us;
    xx += weight * bytes * bytes, xy += weight * bytes * us;
    least = std::min(least, bytes);
    if (bytes > static_cast<double>(*largest->total_bytes)) largest = record;
  }
  const double most = static_cast<double>(*largest->total_bytes);
  if (most < 4 * least || most == 0) return;
  const double us_per_byte = std::max(0.0, (w * xy - x * y) / (w * xx - x * x));
  const double latency_us = (y - us_per_byte * x) / w;
  recorded::LinkFit fit;
  if (latency_us > us_per_byte * least) fit.latency_us = latency_us;
  if (most >= kLeastBandwidthBytes && us_per_byte * most > latency_us) {
    const double factor = *largest->busbw_gb_per_s / *largest->algbw_gb_per_s;
    fit.busbw_gb_per_s = factor / us_per_byte / 1e3;
  }
  for (CollectiveRecord* record : sizes) record->fit = fit;
}

/// Where nobody can leave before all have come, the rank that comes late spends the least time.
void find_late_rank(CollectiveRecord& record, const GroupOutcome& outcome) {
  std::vector<double> us;
  for (const Number& rank_us : *record.rank_latency_us) us.push_back(*rank_us);
  const auto quickest = std::ranges::min_element(us) - us.begin();
  double others_us = *record.latency_us->min;
  for (int i = 0; i < std::ssize(us); ++i) {
    if (i != quickest) others_us = std::min(others_us, us[i]);
  }
  if (others_us < kSlowFactor * us[quickest] || others_us - us[quickest] < noise_us(record)) return;
  const int rank = member_ranks(record)[quickest];
  raise_alarm(record, "slow_rank", {rank},
              fmt::format("{} is slow: the others wait {:.3g} ms for it in each {}; see what else "
                          "runs on its cores and its device",
                          rank_name(rank, outcome), (others_us - us[quickest]) / 1e3,
                          record.collective.text()));
}

/// Among siblings or pairs that do the same over the same kind of link, by their best iterations.
void find_slow_siblings(const Bunch& siblings, const GroupOutcome& outcome) {
  std::vector<double> best_us;
  for (const CollectiveRecord* record : siblings) best_us.push_back(*record->latency_us->min);
  std::ranges::sort(best_us);
  const double usual_us = best_us[(best_us.size() - 1) / 3];
  const auto is_slow = [&](const CollectiveRecord* record) {
    const double us = *record->latency_us->min;
    return us > kSlowFactor * usual_us && us - usual_us > noise_us(*record);
  };
  std::map<int, int> links, slow_links;
  for (const CollectiveRecord* record : siblings) {
    for (const int rank : member_ranks(*record)) ++links[rank], slow_links[rank] += is_slow(record);
  }
  for (CollectiveRecord* record : siblings) {
    if (!is_slow(record) || !record->alarms->empty()) continue;
    const Ranks members = member_ranks(*record);
    const std::string figures =
        fmt::format("{} takes {:.0f} us where others take {:.0f} us", format_size(*record->bytes),
                    *record->latency_us->min, usual_us);
    const auto common = std::ranges::find_if(
        members, [&](int rank) { return links[rank] > 1 && slow_links[rank] == links[rank]; });
    if (common != members.end()) {
      raise_alarm(*record, "slow_rank", {*common},
                  fmt::format("{} is slow on all of its {} links: {}; check its device, its slot "
                              "and its network card",
                              rank_name(*common, outcome), links[*common], figures));
    } else if (members.size() == 2) {
      raise_alarm(
          *record, "slow_link", members,
          fmt::format("the link from {} to {} is slow: {}; check its cable, port or bridge",
                      rank_name(members[0], outcome), rank_name(members[1], outcome), figures));
    } else {
      raise_alarm(*record, "slow_group", members,
                  fmt::format("the group of {} is slow: {}; --pairs finds the link",
                              rank_name(members[0], outcome), figures));
    }
  }
}

void find_paused_ranks(CollectiveRecords& records, const GroupOutcome& outcome) {
  std::vector<double> paused_s;
  for (const RankReport& rank : outcome.ranks)
    paused_s.push_back(number_field(rank.figures, "pauses.paused_s").value_or(0));
  std::vector<double> sorted = paused_s;
  std::ranges::sort(sorted);
  for (int rank = 0; rank < std::ssize(paused_s); ++rank) {
    const double watched_s =
        number_field(outcome.ranks[rank].figures, "pauses.watched_s").value_or(0);
    if (paused_s[rank] < std::max({0.5, watched_s / 4, 5 * sorted[(sorted.size() - 1) / 2]}))
      continue;
    for (CollectiveRecord& record : records) {
      if (std::ranges::count(member_ranks(record), rank) == 0) continue;
      raise_alarm(record, "slow_rank", {rank},
                  fmt::format("{} is slow: it did not run for {:.1f} s of {:.1f} s; look for a CPU "
                              "quota, swapping, or other work on its cores",
                              rank_name(rank, outcome), paused_s[rank], watched_s));
    }
  }
}

}  // namespace

void judge(CollectiveRecords& records, const Task& task, const GroupOutcome& outcome) {
  for (const Bunch& sizes : bunches(records, same_ranks)) fit_sizes(sizes);
  find_paused_ranks(records, outcome);
  if (task.benchmark.iterations < kFewestIterations) return;
  for (const Bunch& alike : bunches(records, same_message)) {
    const CollectiveRecord& first = *alike.front();
    const auto collective =
        static_cast<Collective>(read_choice(first.collective.json(), collective_names()));
    std::array<Bunch, 2> by_reach;
    for (CollectiveRecord* record : alike) {
      const bool lone_pair = collective == Collective::sendrecv && first.ranks == 2;
      if (synchronises(collective) || lone_pair) find_late_rank(*record, outcome);
      by_reach.at(task.spans_hosts(member_ranks(*record)) ? 1 : 0).push_back(record);
    }
    for (const Bunch& siblings : by_reach) {
      if (siblings.size() > 1) find_slow_siblings(siblings, outcome);
    }
  }
}

void compare_with_profile(CollectiveRecords& records, const Task& task, const Hardware& hardware) {
  const std::vector<std::string> exchanges = {"allreduce", "allgather", "reducescatter",
                                              "sendrecv"};
  if (task.pretend_nodes || task.benchmark.matmul) return;
  const Links links = hardware.links();
  for (const Bunch& sizes : bunches(records, same_ranks)) {
    CollectiveRecord& largest = **std::ranges::max_element(
        sizes, {},
        [](const CollectiveRecord* record) { return static_cast<double>(*record->total_bytes); });
    const auto exchange = std::ranges::find(exchanges, largest.collective.text());
    if (exchange == exchanges.end() || largest.timing == "shared") continue;
    const Fabric& fabric =
        task.spans_hosts(member_ranks(largest)) ? links.between_nodes : links.inside_node;
    const Wire wire = fabric.at(exchange - exchanges.begin());
    if (wire.gb_per_s <= 0) continue;
    for (CollectiveRecord* record : sizes) {
      record->profile = recorded::LinkProfile{
          .name = hardware.name, .latency_us = wire.latency_us, .busbw_gb_per_s = wire.gb_per_s};
    }
    const double bytes = static_cast<double>(*largest.total_bytes);
    const double hops_us = wire.latency_us * (static_cast<double>(*largest.group_size) - 1);
    const bool shows_bandwidth =
        bytes >= kLeastBandwidthBytes && bytes / wire.gb_per_s / 1e3 > 4 * hops_us;
    const double gb_per_s = *largest.busbw_gb_per_s;
    if (!shows_bandwidth || kSlowFactor * gb_per_s >= wire.gb_per_s) continue;
    raise_alarm(
        largest, "low_bandwidth", member_ranks(largest),
        fmt::format(
            "{} of {} on ranks {} reaches {:.3g} GB/s, and the {} profile has {:.3g}; check the "
            "transport, or if this machine is wired otherwise, give its profile with --hardware",
            *exchange, format_size(*largest.bytes), largest.members.text(), gb_per_s, hardware.name,
            wire.gb_per_s));
  }
}

}  // namespace parorch::comm
