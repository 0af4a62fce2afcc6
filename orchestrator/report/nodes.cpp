#include "orchestrator/report/nodes.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "orchestrator/record/table.hpp"
#include "orchestrator/report/chart.hpp"

namespace parorch::report {
namespace {

using Peers = std::vector<const NodeRecord*>;

struct Reading {
  const NodeRecord* record = nullptr;
  std::string gpu;
  Spread speed;
  bool slow = false;

  [[nodiscard]] std::string place() const {
    return record->node.text() + (gpu.empty() ? "" : " GPU " + gpu);
  }
};

/// One quantity on all the peers, slowest first.
struct Quantity {
  std::string name;
  std::string unit;
  std::vector<Reading> readings;

  /// Of two the faster, so that a slow node cannot pull its own yardstick down.
  [[nodiscard]] double usual() const { return readings[readings.size() / 2].speed.median; }
};

/// By check, and then by node.
std::map<std::string, Peers> latest_records(const NodeRecords& records) {
  std::map<std::pair<std::string, std::string>, const NodeRecord*> latest;
  for (const NodeRecord& record : records) {
    const NodeRecord*& kept =
        latest[{record.check.text() + " " + record.id.text(), record.node.text()}];
    if (kept == nullptr || kept->started.text() < record.started.text()) kept = &record;
  }
  std::map<std::string, Peers> checks;
  for (const auto& [key, record] : latest) checks[key.first].push_back(record);
  return checks;
}

std::vector<Quantity> quantities_of(const Peers& peers, double threshold) {
  std::map<std::pair<std::string, std::string>, Quantity> by_name;
  for (const NodeRecord* record : peers) {
    for (const auto& reading : *record->readings) {
      const double value = reading->value.number().value_or(0);
      if (value <= 0) continue;
      const std::string name = reading->name.text();
      Quantity& quantity = by_name[{device_of(record->machine), name}];
      quantity.name = record->check.text() + ", " + name;
      quantity.unit = reading->unit.text();
      const auto high = reading->high.number();
      quantity.readings.push_back(
          {record,
           reading->gpu.text(),
           {value, reading->low.number().value_or(value), high.value_or(value), high.has_value()}});
    }
  }
  std::vector<Quantity> quantities;
  for (auto& item : by_name) {
    Quantity& quantity = quantities.emplace_back(std::move(item.second));
    std::ranges::stable_sort(quantity.readings, {},
                             [](const Reading& reading) { return reading.speed.median; });
    const Spread usual = quantity.readings[quantity.readings.size() / 2].speed;
    for (Reading& reading : quantity.readings) {
      reading.slow =
          reading.speed.median < (1 - threshold) * usual.median && reading.speed.high < usual.low;
    }
  }
  return quantities;
}

class Reviewer {
 public:
  explicit Reviewer(double threshold) : threshold_(threshold) {
    review_.details = {
        .title = "Every node",
        .columns = {"node", "check", "device", "outcome", "lowest reading", "of peers"},
        .alignment = "lllllr"};
  }

  void add_check(const Peers& peers) {
    std::map<const NodeRecord*, std::pair<double, std::string>> lowest;
    std::set<const NodeRecord*> slow;
    std::vector<std::string> unmatched;
    for (Quantity& quantity : quantities_of(peers, threshold_)) {
      if (quantity.readings.size() < 2) continue;
      for (const Reading& reading : quantity.readings) {
        const std::pair own(reading.speed.median / quantity.usual(),
                            quantity.name + (reading.gpu.empty() ? "" : ", GPU " + reading.gpu));
        auto& known = lowest.emplace(reading.record, own).first->second;
        known = std::min(known, own);
        if (reading.slow) slow.insert(reading.record);
        note_speed(quantity, reading);
      }
      quantities_.push_back(std::move(quantity));
    }
    for (const NodeRecord* record : peers) {
      nodes_.insert(record->node.text());
      const std::string trouble = add_troubles(*record);
      const auto found = lowest.find(record);
      const bool compared = found != lowest.end();
      if (!compared && !record->readings->empty()) unmatched.push_back(record->node.text());
      review_.details.rows.push_back(
          {record->node.text(), record->check.text(), device_of(record->machine),
           !trouble.empty() ? trouble : std::string(slow.contains(record) ? "slow" : "ok"),
           compared ? found->second.second : "",
           percent_cell(compared ? std::optional(found->second.first) : std::nullopt)});
    }
    if (peers.size() > 1 && std::ranges::all_of(peers, [](const NodeRecord* record) {
          return record->status != Status::ok && !record->machine.is_null();
        })) {
      remarks_.insert(
          fmt::format("{} failed on every node, so look at the check and the set-up first",
                      peers.front()->check.text()));
    }
    if (!unmatched.empty()) {
      remarks_.insert(
          fmt::format("speed in {} was not judged on {}: no peer ran it alike on such a device",
                      peers.front()->check.text(), joined(unmatched)));
    }
    add_odd_software(peers);
  }

  NodeReview finish() {
    std::ranges::stable_sort(review_.findings, {}, &Finding::node);
    review_.nodes = nodes_.size();
    std::set<std::string> named;
    Table& summary = review_.summary;
    for (const Finding& finding : review_.findings) {
      named.insert(finding.node);
      summary.notes.push_back(fmt::format("{}{}: {}", finding.node,
                                          finding.gpu.empty() ? "" : " GPU " + finding.gpu,
                                          finding.text));
    }
    summary.title = named.empty()
                        ? fmt::format("Of {}, none stands out", counted(nodes_.size(), "node"))
                        : fmt::format("Of {}, {} stand{} out", counted(nodes_.size(), "node"),
                                      named.size(), named.size() == 1 ? "s" : "");
    summary.subtitle = fmt::format(
        "A node or GPU is slow if it is over {:g}% below its peers, and outside their noise.",
        100 * threshold_);
    summary.notes.insert(summary.notes.end(), remarks_.begin(), remarks_.end());
    if (!quantities_.empty()) review_.figures.push_back({"nodes", figure()});
    return std::move(review_);
  }

 private:
  void note_speed(const Quantity& quantity, const Reading& reading) {
    const double ratio = reading.speed.median / quantity.usual();
    if (ratio >= 1 - threshold_) return;
    const std::string text = fmt::format("{}: {} {}, {:.0f}% below the peers' {}", quantity.name,
                                         format_figure(reading.speed.median), quantity.unit,
                                         100 * (1 - ratio), format_figure(quantity.usual()));
    if (reading.slow) {
      review_.findings.push_back(
          {reading.record->node.text(), reading.gpu, "slow", "slow in " + text, ratio});
    } else {
      remarks_.insert(
          fmt::format("{} is too noisy to judge in {}; time it for longer", reading.place(), text));
    }
  }

  /// Returns the kind of the first.
  std::string add_troubles(const NodeRecord& record) {
    const std::string node = record.node.text();
    const std::string check = record.check.text();
    const std::size_t before = review_.findings.size();
    if (record.status.is_null()) {
      review_.findings.push_back(
          {node, "", "missing", fmt::format("no result of {}: {}", check, record.error.text())});
    } else if (record.status != Status::ok) {
      review_.findings.push_back(
          {node, "", "failed", fmt::format("{} failed: {}", check, record.error.text())});
    }
    for (const auto& alarm : *record.alarms)
      review_.findings.push_back({node, alarm->gpu.text(), "alarm", alarm->text.text()});
    return review_.findings.size() > before ? review_.findings[before].kind : "";
  }

  /// No fault by itself, but the first thing to look at on a node that stands out.
  void add_odd_software(const Peers& peers) {
    std::map<std::string, std::map<std::string, std::vector<std::string>>> nodes_by_version;
    for (const NodeRecord* record : peers) {
      const Json& versions = field(record->machine, "versions");
      if (!versions.is_object()) continue;
      for (const auto& item : versions.items())
        nodes_by_version[item.key()][plain_text(item.value())].push_back(record->node.text());
    }
    for (const auto& [library, versions] : nodes_by_version) {
      const auto usual = std::ranges::max_element(versions, {}, [](const auto& item) {
                           return item.second.size();
                         })->first;
      for (const auto& [version, nodes] : versions) {
        if (version == usual) continue;
        remarks_.insert(fmt::format("{} is {} on {}, and {} on the peers", library, version,
                                    joined(nodes), usual));
      }
    }
  }

  std::string figure() {
    constexpr std::size_t kMostQuantities = 6;
    constexpr std::size_t kMostBars = 8;
    std::ranges::stable_sort(quantities_, {}, [](const Quantity& quantity) {
      return quantity.readings.front().speed.median / quantity.usual();
    });
    quantities_.resize(std::min(quantities_.size(), kMostQuantities));
    std::vector<Facet> facets;
    for (const Quantity& quantity : quantities_) {
      Facet& facet = facets.emplace_back(Facet{quantity.name, quantity.unit});
      for (const Reading& reading : quantity.readings) {
        const double value = reading.speed.median;
        if (facet.bars.size() == kMostBars) break;
        facet.bars.push_back({reading.place(),
                              {reading.slow ? 0 : value, reading.slow ? value : 0},
                              reading.speed,
                              (1 - threshold_) * quantity.usual(),
                              format_figure(value)});
      }
      facet.left_out = quantity.readings.size() - facet.bars.size();
    }
    return bar_chart({"The slowest nodes and GPUs", "In the readings that differ most."},
                     {{"like its peers", Colour::blue}, {"slow", Colour::orange}}, facets,
                     fmt::format("{:g}% below the peers", 100 * threshold_));
  }

  double threshold_;
  NodeReview review_;
  std::vector<Quantity> quantities_;
  std::set<std::string> nodes_;
  std::set<std::string> remarks_;
};

}  // namespace

NodeReview review_nodes(const NodeRecords& records, double threshold) {
  Reviewer reviewer(threshold);
  for (const auto& item : latest_records(records)) reviewer.add_check(item.second);
  return reviewer.finish();
}

}  // namespace parorch::report
