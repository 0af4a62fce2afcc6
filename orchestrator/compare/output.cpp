// Findings as text and as JSON.
#include <fmt/format.h>

#include <cmath>

#include "common/base/cpus.hpp"
#include "common/base/terminal.hpp"
#include "orchestrator/compare/findings.hpp"
#include "orchestrator/compare/phrases.hpp"
#include "orchestrator/record/legend.hpp"

namespace parorch::compare {
namespace {

using Rows = std::vector<std::vector<std::string>>;

constexpr std::size_t kNameWidth = 43;

std::string full_verdict(const Verdict& verdict) {
  return verdict.text + (verdict.confirm.empty() ? "" : " To confirm: " + verdict.confirm);
}

/// The largest few that matter to the cause, whichever way they went.
void add_items(Rows& rows, const Comparison& comparison, const Cause& cause,
               const std::vector<Change>& items, const std::string& indent) {
  const std::size_t most = comparison.itemised() ? 12 : 4;
  std::vector<const Change*> shown;
  for (const Change& item : items) {
    const double scale_ms = comparison.itemised() ? item.a.value_or(Tally()).ms : cause.delta_ms();
    if (std::abs(item.delta_ms()) >= 0.02 * std::abs(scale_ms)) shown.push_back(&item);
  }
  std::vector<const Change*> by_size = shown;
  std::ranges::stable_sort(by_size, std::greater(),
                           [](const Change* item) { return std::abs(item->delta_ms()); });
  by_size.resize(std::min(by_size.size(), most));
  const char* absent = has_table(comparison) ? "not listed" : "-";
  for (const Change* item : shown) {
    if (std::ranges::count(by_size, item) == 0) continue;
    rows.push_back({indent + short_name(item->name, kNameWidth - indent.size()),
                    item->a ? format_tally(*item->a) : absent,
                    item->b ? format_tally(*item->b) : absent, format_delta(item->delta_ms())});
  }
}

std::string categories_text(const Comparison& comparison) {
  const Profile& a = comparison.a;
  const Profile& b = comparison.b;
  Rows rows = {{"", "A", "B", "B - A"}};
  const auto add = [&](std::string_view name, double a_ms, double b_ms) {
    rows.push_back(
        {std::string(name), format_time(a_ms), format_time(b_ms), format_delta(b_ms - a_ms)});
  };
  for (const Cause& cause : comparison.categories) {
    add(name_of(cause.category), cause.a_ms, cause.b_ms);
    if (!cause.counts) continue;
    add_items(rows, comparison, cause, cause.items(), "  ");
    const std::vector<Change>& other = cause.by_operator ? cause.kernels : cause.operators;
    const bool idle = cause.category == Category::idle;
    if (other.empty() || !(cause.by_operator || idle)) continue;
    rows.push_back({idle && !cause.by_operator ? "  the same, by what the host does:"
                    : idle                     ? "  the same, by gap:"
                                               : "  the same, by kernel:"});
    const std::size_t before = rows.size();
    add_items(rows, comparison, cause, other, "    ");
    if (rows.size() == before) rows.pop_back();
  }
  const double unlisted_a = (1 - explained(a)) * a.total_ms;
  const double unlisted_b = (1 - explained(b)) * b.total_ms;
  if (has_table(comparison) && unlisted_a + unlisted_b > 0)
    add("not listed", unlisted_a, unlisted_b);
  add("total", a.total_ms, b.total_ms);

  std::string title = "Time " + b.clock;
  if (b.clock.starts_with("of ")) title = b.clock.substr(3);
  if (b.clock.starts_with("a ")) title = "Time of " + b.clock;
  if (!a.name.empty()) title = a.name + ": " + title;
  if (!comparison.slow_ranks.empty()) {
    title += ", on rank " + format_cpus(comparison.slow_ranks);
  } else if (a.ranks.size() > 1 || b.ranks.size() > 1) {
    title += ", the mean over ranks";
  }
  return paragraph(title + "; items as calls x time per call") + format_columns(rows, "lrrr");
}

std::string main_cause(const Comparison& comparison) {
  const Cause* main = nullptr;
  const double sign = comparison.b.total_ms >= comparison.a.total_ms ? 1 : -1;
  for (const Cause& cause : comparison.categories) {
    if (cause.counts && sign * cause.delta_ms() > (main != nullptr ? sign * main->delta_ms() : 0))
      main = &cause;
  }
  return main != nullptr ? std::string(name_of(main->category)) : "";
}

std::string configs_text(const std::vector<Pairing>& configs) {
  Rows rows = {{"config", "A", "B", "change", "mostly in"}};
  for (const Pairing& pairing : configs) {
    rows.push_back({short_name(pairing.name, 48), short_name(pairing.a_status, 10),
                    short_name(pairing.b_status, 10), "-", ""});
    if (const auto& timed = pairing.comparison) {
      rows.back() = {rows.back().front(), format_time(timed->a.total_ms),
                     format_time(timed->b.total_ms), fmt::format("{:+.1f}%", 100 * timed->change),
                     timed->tie ? "(noise)" : main_cause(*timed)};
    }
  }
  Legend legend;
  for (const std::string& heading : rows.front()) legend.add(heading);
  for (const Pairing& pairing : configs) legend.add_words_of(pairing.name);
  return format_columns(rows, "lrrrl") + legend.terminal_text();
}

Json items_json(const std::vector<Change>& items) {
  constexpr std::size_t kMost = 50;
  const auto side = [](const std::optional<Tally>& tally) -> Json {
    if (!tally) return nullptr;
    const bool counted = tally->calls > 0;
    return {{"calls", counted ? Json(tally->calls) : Json()},
            {"ms_per_call", counted ? Json(tally->own_ms / tally->calls) : Json()},
            {"ms", tally->ms}};
  };
  Json list = Json::array();
  for (std::size_t i = 0; i < items.size(); ++i) {
    // The list has the largest differences, one way or the other, at its ends.
    if (i >= kMost / 2 && i + kMost / 2 < items.size()) continue;
    const Change& item = items[i];
    list.push_back({{"name", item.name},
                    {"a", side(item.a)},
                    {"b", side(item.b)},
                    {"delta_ms", item.delta_ms()}});
  }
  return list;
}

Json causes_json(const Comparison& comparison) {
  Json causes = Json::array();
  for (const Cause& cause : comparison.categories) {
    if (!cause.counts) continue;
    causes.push_back({{"category", name_of(cause.category)},
                      {"a_ms", cause.a_ms},
                      {"b_ms", cause.b_ms},
                      {"delta_ms", cause.delta_ms()},
                      {"detail", describe(cause, comparison)},
                      {"kernels", items_json(cause.kernels)},
                      {"operators", items_json(cause.operators)}});
  }
  return causes;
}

Json side_json(const std::string& path, const Profile* profile) {
  if (profile == nullptr) return {{"path", path}, {"total_ms", nullptr}, {"explained", nullptr}};
  return {{"path", path}, {"total_ms", profile->total_ms}, {"explained", explained(*profile)}};
}

}  // namespace

std::string findings_text(const Findings& findings) {
  std::string text = paragraph(findings.a_name, "A  ") + paragraph(findings.b_name, "B  ") + "\n";
  if (!findings.configs.empty()) text += configs_text(findings.configs) + "\n";
  if (findings.shown && (findings.configs.empty() || !findings.shown->tie))
    text += categories_text(*findings.shown) + "\n";
  for (const std::string& note : findings.notes) text += paragraph(note, "- ");
  text += (findings.notes.empty() ? "" : "\n") + paragraph(findings.verdict.text);
  if (!findings.verdict.confirm.empty())
    text += "\nTo confirm:\n  " + printable(findings.verdict.confirm) + "\n";
  return text;
}

Json findings_json(const Findings& findings) {
  const std::optional<Comparison>& shown = findings.shown;
  const std::string& confirm = findings.verdict.confirm;
  Json json = {{"causes", shown ? causes_json(*shown) : Json::array()},
               {"notes", findings.notes},
               {"verdict", full_verdict(findings.verdict)},
               {"confirm", confirm.empty() ? Json() : Json(confirm)},
               {"change", findings.worst_change ? Json(*findings.worst_change) : Json()},
               {"slow_ranks", shown ? shown->slow_ranks : std::vector<int>()},
               {"a", side_json(findings.a_name, shown ? &shown->a : nullptr)},
               {"b", side_json(findings.b_name, shown ? &shown->b : nullptr)},
               {"configs", Json::array()}};
  for (const Pairing& pairing : findings.configs) {
    const std::optional<Comparison>& timed = pairing.comparison;
    json["configs"].push_back({{"name", pairing.name},
                               {"a_status", pairing.a_status},
                               {"b_status", pairing.b_status},
                               {"a_ms", timed ? Json(timed->a.total_ms) : Json()},
                               {"b_ms", timed ? Json(timed->b.total_ms) : Json()},
                               {"change", timed ? Json(timed->change) : Json()},
                               {"causes", timed ? causes_json(*timed) : Json::array()},
                               {"verdict", timed ? Json(full_verdict(timed->verdict)) : Json()}});
  }
  return json;
}

}  // namespace parorch::compare
