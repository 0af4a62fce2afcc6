#include "orchestrator/report/figures.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "orchestrator/record/table.hpp"
#include "orchestrator/report/breakdown.hpp"
#include "orchestrator/report/chart.hpp"
#include "orchestrator/report/table.hpp"

namespace parorch::report {
namespace {

template <class Member>
bool all_share(const View& view, Member member) {
  return std::ranges::count(view.blocks, view.blocks.front().*member, member) ==
         std::ssize(view.blocks);
}

/// A figure may be shown by itself, so it says all that its numbers depend on.
std::string conditions(const View& view) {
  std::string text = view.group->title();
  const Block& first = view.blocks.front();
  if (all_share(view, &Block::work) && !first.work.empty()) text += ", " + first.work;
  if (all_share(view, &Block::settings)) text += ", " + first.settings;
  return text + ". " + view.group->caveat;
}

/// The best of each strategy, then the next fastest, and some of those that failed.
std::vector<const Entry*> shown_entries(const Block& block) {
  constexpr std::size_t kMostBars = 12;
  constexpr std::size_t kPlacesForFailures = 3;
  std::vector<const Entry*> ran;
  std::vector<const Entry*> failed;
  std::set<std::string> strategies;
  for (const Entry& entry : block.entries) {
    const TrainingRecord& record = entry.record();
    if (record.status == Status::ok) {
      const auto leaders = std::ssize(strategies);
      const bool leads = strategies.insert(record.strategy.text()).second;
      ran.insert(leads ? ran.begin() + leaders : ran.end(), &entry);
    } else if (record.status != Status::invalid) {
      failed.push_back(&entry);
    }
  }
  ran.resize(std::min(ran.size(), kMostBars - std::min(failed.size(), kPlacesForFailures)));
  failed.resize(std::min(failed.size(), kMostBars - ran.size()));
  ran.insert(ran.end(), failed.begin(), failed.end());
  std::ranges::sort(ran);  // Back into the block's order.
  return ran;
}

double total(const Bar& bar) { return std::accumulate(bar.parts.begin(), bar.parts.end(), 0.0); }

/// A facet for each block, with the bars that `draw` gives. Empty if no bar has a length or, with
/// `failures_count`, a failure. Without a `unit`, each has that of its block's speeds.
template <class Draw>
std::vector<Facet> facets_of(const View& view, const char* unit, bool failures_count, Draw draw) {
  std::vector<Facet> facets;
  for (const Block& block : view.blocks) {
    Facet facet{view.name_of(block), unit != nullptr ? unit : block.headline_unit};
    if (!all_share(view, &Block::settings)) facet.title += " · " + block.settings;
    for (const Entry* entry : shown_entries(block)) {
      Entry shown = *entry;
      shown.speed = block.headline_speed(*entry);
      Bar bar = draw(shown);
      bar.label = entry->name;
      if (entry->record().status != Status::ok) bar.failure = entry->outcome();
      if (total(bar) > 0 || (failures_count && !bar.failure.empty()))
        facet.bars.push_back(std::move(bar));
    }
    if (facet.bars.empty()) continue;
    facet.left_out = std::ranges::count_if(block.entries,
                                           [](const Entry& entry) {
                                             return entry.record().status != Status::invalid;
                                           }) -
                     shown_entries(block).size();
    facets.push_back(std::move(facet));
  }
  return facets;
}

std::string throughput_figure(const View& view) {
  const auto facets = facets_of(view, nullptr, true, [](const Entry& entry) -> Bar {
    if (!entry.speed) return {};
    const double rate = entry.speed->median;
    const bool leads = entry.tie || entry.ratio.value_or(Spread()).median > 1 - 1e-12;
    return {.parts = {leads ? rate : 0, leads ? 0 : rate},
            .spread = entry.speed,
            .text = format_figure(rate)};
  });
  if (facets.empty()) return "";
  return bar_chart({"Throughput", conditions(view)},
                   {{"fastest, or in a tie with it", Colour::blue}, {"slower", Colour::grey}},
                   facets);
}

/// Ranks that share a GPU have a part of it each.
std::optional<double> limit_gb(const TrainingRecord& record) {
  const auto count = [&](const char* key) {
    return std::max(1.0, number_field(record.config, key).value_or(1));
  };
  const Json& devices = field(record.machine, "devices");
  const double processes =
      record.timing == "shared" ? count("ranks") / count("nodes") * count("copies") : 1;
  std::optional<double> bytes = number_field(record.config, "memory_limit");
  for (const Json& device : devices) {
    const double part = number_field(device, "memory_bytes").value_or(0) /
                        std::ceil(processes / static_cast<double>(devices.size()));
    if (part > 0 && (!bytes || part < *bytes)) bytes = part;
  }
  return bytes ? std::optional(*bytes / 1e9) : std::nullopt;
}

Bar memory_bar(const Entry& entry) {
  const TrainingRecord& record = entry.record();
  const Json& profile = record.mem_profile;
  Bar bar{.limit = limit_gb(record)};
  // Outside engines name some of the same kinds, but theirs do not add up.
  const bool split = !field(profile, "weights_gb").is_null();
  for (const char* kind :
       {"weights_gb", "gradients_gb", "optimizer_states_gb", "activations_gb", "buffers_gb"})
    bar.parts.push_back(split ? number_field(profile, kind).value_or(0) : 0);
  const double peak = peak_memory_gb(record).value_or(0);
  bar.parts.push_back(split ? 0 : peak);
  if (!record.gpu.is_null() && peak > 0)
    bar.parts.push_back(std::max(0.0, record.device_gb.number().value_or(0) - total(bar)));
  bar.text = format_gigabytes(total(bar));
  if (record.status != Status::ok) bar.text = record.status.text() + " " + bar.text;
  return bar;
}

std::string memory_figure(const View& view) {
  std::vector<Facet> facets = facets_of(view, "GB", true, memory_bar);
  std::erase_if(facets, [](const Facet& facet) {
    return std::ranges::none_of(facet.bars, [](const Bar& bar) { return total(bar) > 0; });
  });
  if (facets.empty()) return "";
  return bar_chart({"Memory of the fullest rank", conditions(view)},
                   {{"weights", Colour::blue},
                    {"gradients", Colour::sky},
                    {"optimizer", Colour::orange},
                    {"activations", Colour::green},
                    {"buffers", Colour::purple},
                    {"peak allocated", Colour::blue},
                    {"libraries", Colour::grey}},
                   facets, view.group->timing == "shared" ? "a rank's share" : "limit");
}

Bar time_bar(const Entry& entry) {
  const TrainingRecord& record = entry.record();
  Bar bar;
  if (record.status != Status::ok) return bar;
  bar.parts = step_parts_ms(record);
  bar.text = format_figure(total(bar));
  return bar;
}

std::string time_figure(const View& view) {
  const std::vector<Facet> facets = facets_of(view, "ms", false, time_bar);
  if (facets.empty()) return "";
  std::vector<Series> series = {{"matmul", Colour::blue},
                                {"attention", Colour::sky},
                                {"optimizer", Colour::orange},
                                {"other compute", Colour::green},
                                {"exposed communication", Colour::purple},
                                {"copy", Colour::yellow},
                                {"idle", Colour::grey}};
  std::string source = " From one step with a clock around each operation, which can lengthen it.";
  if (view.group->timing == "projected") {
    source.clear();
    series[0].name = "computation, measured";
    series[1] = {"exposed communication, modelled", Colour::purple};
    series[2] = {"pipeline bubble, modelled", Colour::grey};
  }
  return bar_chart({"Where a step's time goes, averaged over ranks", conditions(view) + source},
                   series, facets);
}

/// Of the whole ranking group, in its first view.
std::string prediction_figure(const View& view) {
  const RankingGroup& group = *view.group;
  if (group.timing != "measured" || view.blocks.data() != group.blocks.data()) return "";
  std::vector<Curve> curves;
  for (const Block& block : group.blocks) {
    for (const Entry& entry : block.entries) {
      const double measured = entry.record().step_ms->median.number().value_or(0);
      const double planned = entry.record().prediction->step_ms.number().value_or(0);
      if (measured <= 0 || planned <= 0) continue;
      if (curves.empty() || curves.back().name != block.model) {
        if (curves.size() < kColours) {
          curves.push_back({block.model});
        } else {
          curves.back().name = "larger models";
        }
      }
      curves.back().points.push_back(
          {measured,
           {planned, planned, planned},
           fmt::format("{}, {}, {}: predicted {} ms, measured {} ms", block.model, block.work,
                       entry.name, format_figure(planned), format_figure(measured))});
    }
  }
  if (curves.empty()) return "";
  return curve_chart(
      {"Predicted against measured", conditions({&group, group.blocks}) + " The band is ±10%."},
      Plot::parity, "measured step, ms", "step that plan predicted, ms", curves);
}

}  // namespace

std::string View::name_of(const Block& block) const {
  if (all_share(*this, &Block::work) || block.work.empty()) return block.model;
  return block.model + ", " + block.work;
}

std::vector<View> views_of(const std::vector<RankingGroup>& groups) {
  constexpr std::size_t kMostBlocks = 6;
  std::vector<View> views;
  for (const RankingGroup& group : groups) {
    for (std::span<const Block> rest = group.blocks; !rest.empty();) {
      std::size_t count = std::min(rest.size(), kMostBlocks);
      // A model's blocks stay together if they fit.
      if (count < rest.size() && rest[count].model != rest.front().model) {
        while (rest[count].model == rest[count - 1].model) --count;
      }
      views.push_back({&group, rest.first(count)});
      rest = rest.subspan(count);
    }
  }
  return views;
}

std::vector<Figure> figures_of(const View& view) {
  std::vector<Figure> figures = {{"throughput", throughput_figure(view)},
                                 {"memory", memory_figure(view)},
                                 {"time", time_figure(view)},
                                 {"prediction", prediction_figure(view)}};
  std::erase_if(figures, [](const Figure& figure) { return figure.svg.empty(); });
  return figures;
}

}  // namespace parorch::report
