// A noisy machine must raise no alarm, so each test asks for a large factor and a large difference,
// in a figure that chance does not move.
#include "orchestrator/comm/health.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "common/base/values.hpp"
#include "orchestrator/record/speed.hpp"

namespace parorch::comm {
namespace {

using Bunch = std::vector<Json*>;

constexpr int kFewestIterations = 5;
constexpr double kSlowFactor = 2;
/// Below this, a message's time is mostly latency on any fabric.
constexpr double kLeastBandwidthBytes = 8 << 20;

double number(const Json* record, std::string_view path) {
  return number_field(*record, path).value_or(0);
}

/// The least difference that is not the scheduler's: time slices are milliseconds long.
double noise_us(const Json& record) {
  if (record["timing"] == "shared") return 25'000;
  return record["backend"] == "cuda" ? 50 : 10'000;
}

void raise_alarm(Json& record, const char* kind, const Json& ranks, const std::string& text) {
  record["alarms"].push_back({{"kind", kind}, {"ranks", ranks}, {"text", text}});
}

std::string rank_name(int rank, const GroupOutcome& outcome) {
  return fmt::format("rank {} on {}", rank, outcome.ranks.at(rank).host);
}

/// The timed records, bunched by their values of `keys`.
std::vector<Bunch> bunches(Records& records, const std::vector<std::string>& keys) {
  std::map<std::string, Bunch> alike;
  for (Json& record : records) {
    std::string key;
    for (const std::string& name : keys) key += text_field(record, name) + "\n";
    if (!record["latency_us"].is_null() && record["group_size"] > 1) alike[key].push_back(&record);
  }
  std::vector<Bunch> all;
  for (auto& item : alike) all.push_back(std::move(item.second));
  return all;
}

/// time = latency + bytes / bandwidth, by least squares on the relative error.
void fit_sizes(const Bunch& sizes) {
  double w = 0, x = 0, y = 0, xx = 0, xy = 0;
  double least = number(sizes.front(), "total_bytes");
  const Json* largest = sizes.front();
  for (const Json* record : sizes) {
    const double bytes = number(record, "total_bytes");
    const double us = std::max(number(record, "latency_us.median"), 1e-3);
    const double weight = 1 / (us * us);
    w += weight, x += weight * bytes, y += weight * us;
    xx += weight * bytes * bytes, xy += weight * bytes * us;
    least = std::min(least, bytes);
    if (bytes > number(largest, "total_bytes")) largest = record;
  }
  const double most = number(largest, "total_bytes");
  if (most < 4 * least || most == 0) return;
  const double us_per_byte = std::max(0.0, (w * xy - x * y) / (w * xx - x * x));
  const double latency_us = (y - us_per_byte * x) / w;
  Json fit = {{"latency_us", nullptr}, {"busbw_gb_per_s", nullptr}};
  if (latency_us > us_per_byte * least) fit["latency_us"] = latency_us;
  if (most >= kLeastBandwidthBytes && us_per_byte * most > latency_us) {
    const double factor = number(largest, "busbw_gb_per_s") / number(largest, "algbw_gb_per_s");
    fit["busbw_gb_per_s"] = factor / us_per_byte / 1e3;
  }
  for (Json* record : sizes) (*record)["fit"] = fit;
}

/// Where nobody can leave before all have come, the rank that comes late spends the least time.
void find_late_rank(Json& record, const GroupOutcome& outcome) {
  const std::vector<double> us = record["rank_latency_us"];
  const auto quickest = std::ranges::min_element(us) - us.begin();
  double others_us = record["latency_us"]["min"];
  for (int i = 0; i < std::ssize(us); ++i) {
    if (i != quickest) others_us = std::min(others_us, us[i]);
  }
  if (others_us < kSlowFactor * us[quickest] || others_us - us[quickest] < noise_us(record)) return;
  const int rank = record["members"][quickest];
  raise_alarm(record, "slow_rank", {rank},
              fmt::format("{} is slow: the others wait {:.3g} ms for it in each {}; see what else "
                          "runs on its cores and its device",
                          rank_name(rank, outcome), (others_us - us[quickest]) / 1e3,
                          text_field(record, "collective")));
}

/// Among siblings or pairs that do the same over the same kind of link, by their best iterations.
void find_slow_siblings(const Bunch& siblings, const GroupOutcome& outcome) {
  std::vector<double> best_us;
  for (const Json* record : siblings) best_us.push_back(number(record, "latency_us.min"));
  std::ranges::sort(best_us);
  const double usual_us = best_us[(best_us.size() - 1) / 3];
  const auto is_slow = [&](const Json* record) {
    const double us = number(record, "latency_us.min");
    return us > kSlowFactor * usual_us && us - usual_us > noise_us(*record);
  };
  std::map<int, int> links, slow_links;
  for (const Json* record : siblings) {
    for (const int rank : (*record)["members"]) ++links[rank], slow_links[rank] += is_slow(record);
  }
  for (Json* record : siblings) {
    if (!is_slow(record) || !(*record)["alarms"].empty()) continue;
    const Ranks members = (*record)["members"];
    const std::string figures =
        fmt::format("{} takes {:.0f} us where others take {:.0f} us",
                    format_size((*record)["bytes"]), number(record, "latency_us.min"), usual_us);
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

void find_paused_ranks(Records& records, const GroupOutcome& outcome) {
  std::vector<double> paused_s;
  for (const RankReport& rank : outcome.ranks)
    paused_s.push_back(number(&rank.figures, "pauses.paused_s"));
  std::vector<double> sorted = paused_s;
  std::ranges::sort(sorted);
  for (int rank = 0; rank < std::ssize(paused_s); ++rank) {
    const double watched_s = number(&outcome.ranks[rank].figures, "pauses.watched_s");
    if (paused_s[rank] < std::max({0.5, watched_s / 4, 5 * sorted[(sorted.size() - 1) / 2]}))
      continue;
    for (Json& record : records) {
      if (std::count(record["members"].begin(), record["members"].end(), rank) == 0) continue;
      raise_alarm(record, "slow_rank", {rank},
                  fmt::format("{} is slow: it did not run for {:.1f} s of {:.1f} s; look for a CPU "
                              "quota, swapping, or other work on its cores",
                              rank_name(rank, outcome), paused_s[rank], watched_s));
    }
  }
}

}  // namespace

void judge(Records& records, const Task& task, const GroupOutcome& outcome) {
  for (const Bunch& sizes : bunches(records, {"collective", "op", "dtype", "members"}))
    fit_sizes(sizes);
  find_paused_ranks(records, outcome);
  if (task.benchmark.iterations < kFewestIterations) return;
  for (const Bunch& alike : bunches(records, {"collective", "op", "dtype", "bytes", "transport"})) {
    const Json& first = *alike.front();
    const auto collective =
        static_cast<Collective>(read_choice(first["collective"], collective_names()));
    std::array<Bunch, 2> by_reach;
    for (Json* record : alike) {
      const bool lone_pair = collective == Collective::sendrecv && first["ranks"] == 2;
      if (synchronises(collective) || lone_pair) find_late_rank(*record, outcome);
      by_reach.at(task.spans_hosts((*record)["members"]) ? 1 : 0).push_back(record);
    }
    for (const Bunch& siblings : by_reach) {
      if (siblings.size() > 1) find_slow_siblings(siblings, outcome);
    }
  }
}

void compare_with_profile(Records& records, const Task& task, const Hardware& hardware) {
  const std::vector<std::string> exchanges = {"allreduce", "allgather", "reducescatter",
                                              "sendrecv"};
  if (task.pretend_nodes || task.benchmark.matmul) return;
  for (const Bunch& sizes : bunches(records, {"collective", "op", "dtype", "members"})) {
    Json& largest = **std::ranges::max_element(
        sizes, {}, [](const Json* record) { return number(record, "total_bytes"); });
    const auto exchange = std::ranges::find(exchanges, text_field(largest, "collective"));
    if (exchange == exchanges.end() || largest["timing"] == "shared") continue;
    const Fabric& fabric =
        task.spans_hosts(largest["members"]) ? hardware.between_nodes : hardware.inside_node;
    const Wire wire = fabric.at(exchange - exchanges.begin());
    if (wire.gb_per_s <= 0) continue;
    for (Json* record : sizes) {
      (*record)["profile"] = {{"name", hardware.name},
                              {"latency_us", wire.latency_us},
                              {"busbw_gb_per_s", wire.gb_per_s}};
    }
    const double bytes = number(&largest, "total_bytes");
    const double hops_us = wire.latency_us * (number(&largest, "group_size") - 1);
    const bool shows_bandwidth =
        bytes >= kLeastBandwidthBytes && bytes / wire.gb_per_s / 1e3 > 4 * hops_us;
    const double gb_per_s = number(&largest, "busbw_gb_per_s");
    if (!shows_bandwidth || kSlowFactor * gb_per_s >= wire.gb_per_s) continue;
    raise_alarm(
        largest, "low_bandwidth", largest["members"],
        fmt::format(
            "{} of {} on ranks {} reaches {:.3g} GB/s, and the {} profile has {:.3g}; check the "
            "transport, or if this machine is wired otherwise, give its profile with --hardware",
            *exchange, format_size(largest["bytes"]), largest["members"].dump(), gb_per_s,
            hardware.name, wire.gb_per_s));
  }
}

}  // namespace parorch::comm
