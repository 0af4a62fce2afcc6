#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "orchestrator/compare/names.hpp"
#include "orchestrator/compare/phrases.hpp"
#include "orchestrator/compare/pytorch.hpp"

namespace parorch::compare {
namespace {

using Side = RowTimes TableRow::*;

/// Both a kernel's name and its operator's tell these. The others are often in doubt: the cut name
/// of a copy or of an update is that of any elementwise kernel.
constexpr std::array kClear = {Category::matmul, Category::attention, Category::communication};
constexpr std::array kVague = {Category::optimizer, Category::other_compute, Category::copy};

struct Entry {
  Meaning meaning;
  Tally tally;
  std::string full_name;
};
using Entries = std::vector<Entry>;

double total_ms(const RowTimes& times, double calls) {
  return times.total_ms.value_or(times.self_ms.value_or(times.average_ms.value_or(0) * calls));
}

Tally self_tally(const TableRow& row, Side side) {
  const RowTimes& times = row.*side;
  const double ms = times.self_ms.value_or(total_ms(times, row.calls));
  return {row.calls, ms, ms};
}

/// Without a column of self time, only operators that call no others can be added up.
bool may_nest(const TableRow& row, Side side) {
  return !(row.*side).self_ms && wraps_operators(row.name);
}

/// From the largest share that a row states, for a table pasted without its last lines.
std::optional<double> implied_total_ms(const Table& table, Side side) {
  const auto share = [&](const TableRow& row) { return (row.*side).self_percent.value_or(0); };
  const RowTimes& top = (*std::ranges::max_element(table.rows, {}, share)).*side;
  if (!top.self_ms || top.self_percent.value_or(0) < 0.01) return std::nullopt;
  return *top.self_ms * 100 / *top.self_percent;
}

std::optional<double> total_of(const Table& table, Side side, Profile& profile) {
  if (!(table.rows.front().*side).self_ms) {
    profile.notes.emplace_back(
        "it has no column of self time, so only operators that call no others are counted");
    return std::nullopt;  // The releases that print such tables add nested times up.
  }
  const std::optional<double>& stated = profile.on_gpu ? table.device_ms : table.host_ms;
  const std::optional<double> implied = implied_total_ms(table, side);
  if (!stated) return implied;
  if (!implied || !table.totals_apart || std::abs(*stated - *implied) <= 0.05 * *implied)
    return stated;
  profile.notes.push_back(
      fmt::format("the total of {} does not fit its rows' shares, and is taken for another table's",
                  format_time(*stated)));
  return implied;
}

bool ran_on_host(const TableRow& row) {
  const bool has_columns = row.host.self_ms || row.host.total_ms || row.host.average_ms;
  // Asynchronous operators may show no time on the host.
  if (!has_columns || total_ms(row.host, row.calls) == 0) return is_surely_operator(row.name);
  return true;
}

template <class Test>
double sum_ms(const Entries& entries, Test counts) {
  double sum = 0;
  for (const Entry& entry : entries) sum += counts(entry.meaning) ? entry.tally.ms : 0;
  return sum;
}

double sum_ms(const Entries& entries, Category category) {
  return sum_ms(entries, [&](const Meaning& meaning) { return meaning.category == category; });
}

/// `record_param_comms` holds the same kernels as the rows that name their collectives.
void keep_one_view_of_collectives(Entries& operators) {
  const auto is_general = [](const Meaning& meaning) {
    return meaning.name == "record_param_comms";
  };
  const double general_ms = sum_ms(operators, is_general);
  const bool keep_named = sum_ms(operators, Category::communication) >= 1.95 * general_ms;
  std::erase_if(operators, [&](const Entry& entry) {
    return entry.meaning.category == Category::communication &&
           is_general(entry.meaning) == keep_named;
  });
}

struct Views {
  Entries kernels;
  Entries operators;
  Entries labels;  ///< Of unknown names, and too long to be kernels.
};

Views device_views(const Table& table, double total) {
  std::set<std::string_view> on_host;
  for (const TableRow& row : table.rows) {
    if (ran_on_host(row)) on_host.insert(row.name);
  }
  Views views;
  Entries doubtful;
  for (const TableRow& row : table.rows) {
    const Tally tally = self_tally(row, &TableRow::device);
    // The device time of a runtime call is that of some kernel whose id it happens to share.
    if (tally.ms == 0 || is_runtime_call(row.name) || is_known_label(row.name)) continue;
    if (ran_on_host(row)) {
      if (!may_nest(row, &TableRow::device))
        views.operators.push_back({operator_meaning(row.name), tally});
    } else if (is_surely_kernel(row.name)) {
      views.kernels.push_back({kernel_meaning(row.name), tally, row.name});
    } else if (!on_host.contains(row.name)) {
      doubtful.push_back({kernel_meaning(row.name), tally, row.name});
    }
  }
  keep_one_view_of_collectives(views.operators);

  // A user's label looks like a kernel, but spans others and so does not fit the total beside them.
  const auto recognised = [](const Meaning& meaning) { return meaning.recognised; };
  double counted = std::max(sum_ms(views.kernels, [](const Meaning&) { return true; }),
                            sum_ms(views.operators, recognised));
  std::ranges::stable_sort(doubtful, {}, [](const Entry& entry) { return entry.tally.ms; });
  for (Entry& entry : doubtful) {
    if (counted + entry.tally.ms > 1.002 * total) {
      views.labels.push_back(std::move(entry));
      continue;
    }
    counted += entry.tally.ms;
    views.kernels.push_back(std::move(entry));
  }
  return views;
}

/// Rows are cut off, so either view is only a lower bound, and the larger one is taken. What one
/// view has beyond the other may be among the other's unrecognised rows, which then count for less.
RankTimes count_once(const Views& views) {
  RankTimes times;
  for (const Entry& entry : views.kernels)
    times[entry.meaning.category].kernels[entry.meaning.name].add(entry.tally);
  for (const Entry& entry : views.operators)
    times[entry.meaning.category].operators[entry.meaning.name].add(entry.tally);
  double beyond_kernels = 0;
  double beyond_operators = 0;
  for (const Category category : kClear) {
    const double kernels = sum_ms(views.kernels, category);
    const double operators = sum_ms(views.operators, category);
    times[category].ms = std::max(kernels, operators);
    beyond_kernels += times[category].ms - kernels;
    beyond_operators += times[category].ms - operators;
  }
  const auto vague_part = [](const Entries& entries, double counted_already) {
    RankTimes part;
    for (const Category category : kVague) part[category].ms = sum_ms(entries, category);
    const double unknown = sum_ms(entries, [](auto& meaning) { return !meaning.recognised; });
    part[Category::other_compute].ms -= std::min(unknown, counted_already);
    return part;
  };
  const RankTimes kernels = vague_part(views.kernels, beyond_kernels);
  const RankTimes operators = vague_part(views.operators, beyond_operators);
  const RankTimes& larger = operators.sum_ms() >= 0.9 * kernels.sum_ms() ? operators : kernels;
  for (const Category category : kVague) times[category].ms = larger[category].ms;
  return times;
}

/// Gloo works on threads of its own, which the total below the table may leave out.
RankTimes host_times(const Table& table, std::optional<double>& total) {
  const bool has_prefixes = std::ranges::any_of(
      table.rows, [](const TableRow& row) { return row.name.starts_with("aten::"); });
  RankTimes times;
  for (const TableRow& row : table.rows) {
    if (may_nest(row, &TableRow::host)) continue;
    Meaning meaning = operator_meaning(row.name);
    Tally tally = self_tally(row, &TableRow::host);
    if (meaning.category == Category::communication && tally.ms == 0) {
      tally.ms = tally.own_ms = total_ms(row.host, row.calls);
      if (total) *total += tally.ms;
    }
    const bool is_label = !meaning.recognised && has_prefixes && !is_surely_operator(row.name);
    if (meaning.category == Category::idle) meaning.name = kLoader;
    if (is_label) meaning.category = Category::idle;
    if (is_step_label(row.name)) meaning.name = kOutside;
    times[meaning.category].ms += tally.ms;
    times[meaning.category].kernels[meaning.name].add(tally);
  }
  return times;
}

void add_host_labels(Profile& profile, const Table& table) {
  double updates = 0;
  for (const TableRow& row : table.rows) {
    const double ms = total_ms(row.host, row.calls);
    if (is_optimizer_label(row.name)) updates = std::max(updates, row.calls);
    if (is_data_loader(row.name)) profile.loader_ms = std::max(profile.loader_ms, ms);
    if (!is_step_label(row.name) || ms == 0) continue;
    profile.work += row.calls;
    if (profile.on_gpu && row.host.total_ms) profile.wall_ms = profile.wall_ms.value_or(0) + ms;
  }
  if (profile.work == 0) profile.work = updates;
}

}  // namespace

Profile table_profile(const Table& table) {
  Profile profile{.source = Source::table, .work_unit = "step", .notes = table.notes};
  profile.on_gpu = std::ranges::any_of(
      table.rows, [](const TableRow& row) { return total_ms(row.device, row.calls) > 0; });
  profile.on_gpu = profile.on_gpu || table.device_ms.value_or(0) > 0;
  profile.clock = profile.on_gpu ? "of GPU time" : "of CPU time";
  const Side side = profile.on_gpu ? &TableRow::device : &TableRow::host;
  std::optional<double> total = total_of(table, side, profile);
  if (profile.on_gpu) {
    const Views views = device_views(table, total.value_or(HUGE_VAL));
    profile.ranks.push_back(count_once(views));
    std::map<std::string, double> kernel_ms;
    for (const Entry& entry : views.kernels) kernel_ms[entry.full_name] += entry.tally.ms;
    add_kernel_evidence(profile, kernel_ms);
    for (const Entry& entry : views.kernels) {
      if (!entry.meaning.recognised)
        profile.unknown_kernel_ms[entry.meaning.name] += entry.tally.ms;
    }
    if (!views.labels.empty()) {
      profile.notes.push_back(
          fmt::format("{} of its rows, such as {}, do not fit its total beside the kernels, and "
                      "are left out as labels",
                      views.labels.size(), short_name(views.labels.back().full_name)));
    }
  } else {
    profile.ranks.push_back(host_times(table, total));
  }
  if (!total) profile.notes.emplace_back("its total is not known, so its rows' sum stands for it");
  profile.total_ms = total.value_or(profile.ranks.front().sum_ms());
  add_host_labels(profile, table);
  return profile;
}

}  // namespace parorch::compare
