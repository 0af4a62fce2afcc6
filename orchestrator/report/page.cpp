// The page is complete as written here; page.js only hides, reorders and opens its parts. Whatever
// comes from a record goes through `escaped`.
#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "orchestrator/record/record_json.hpp"
#include "orchestrator/record/table.hpp"
#include "orchestrator/report/breakdown.hpp"
#include "orchestrator/report/collectives.hpp"
#include "orchestrator/report/html.hpp"
#include "orchestrator/report/loss.hpp"
#include "orchestrator/report/report.hpp"
#include "orchestrator/report/tables.hpp"

namespace parorch::report {
namespace {

using Words = std::vector<std::string>;

const char* style_of(const TrainingRecord& record) {
  if (record.status == Status::ok) return "ok";
  if (record.status == Status::oom) return "oom";
  return record.status == Status::invalid ? "invalid" : "failed";
}

Cell work_cell(const TrainingRecord& record) {
  const auto seq = record.seq_len.number();
  if (!seq || record.batch_size.is_null()) return {"-"};
  return {fmt::format("{} × {}", global_batch(record), *seq), global_batch(record) * *seq};
}

/// Which of its ranking group's models a view has, if not all.
std::string view_title(const View& view) {
  const Block& first = view.blocks.front();
  const Block& last = view.blocks.back();
  std::string title = view.group->title();
  if (view.blocks.size() == view.group->blocks.size()) return title;
  title += ": " + first.model;
  if (first.model != last.model) return title + " to " + last.model;
  const auto namesakes = std::ranges::count(view.group->blocks, first.model, &Block::model);
  return namesakes > std::ssize(view.blocks) ? title + ", from " + first.work : title;
}

/// "Tokens a second for each GPU", "Steps a second", or "Speed" where its blocks differ.
std::string speed_heading(const View& view) {
  Words kinds;
  const std::string& first = view.blocks.front().rank_unit;
  if (std::ranges::count(view.blocks, first, &Block::headline_unit) == std::ssize(view.blocks))
    return "Tokens a second for each " + first.substr(first.rfind('/') + 1);
  for (const Block& block : view.blocks) {
    const std::string& kind = block.headline_unit;
    if (std::ranges::count(kinds, kind) == 0) kinds.push_back(kind);
  }
  if (kinds.size() > 1) return "Speed";
  std::string heading = kinds.front().substr(0, kinds.front().find('/')) + " a second";
  heading.front() = static_cast<char>(std::toupper(heading.front()));
  return heading;
}

std::string facts_html(const Block& block, const Entry& entry) {
  const TrainingRecord& record = entry.record();
  std::string html;
  const auto add = [&](const char* name, const std::string& text) {
    if (!text.empty()) html += fmt::format("<dt>{}</dt><dd>{}</dd>", name, escaped(text));
  };
  if (const auto speed = block.shown_speed(entry); speed && speed->known) {
    add("spread", fmt::format("{} to {} {}", format_figure(speed->low), format_figure(speed->high),
                              block.unit));
  }
  add("repeats", repeats_line(record));
  if (entry.records.size() > 1) add("runs", std::to_string(entry.records.size()));
  if (const auto ms = record.prediction->step_ms.number()) {
    add("predicted",
        fmt::format("{} ms a step, for {}", format_figure(ms), record.prediction->hardware.text()));
  }
  add("rank at fault", record.failure->rank.text());
  add("its host", record.failure->host.text());
  add("phase", record.failure->phase.text());
  add("step", record.failure->step.text());
  for (const Text& note : *record.notes) add("note", plain_text(note.json()));
  add("hosts", joined(entry.hosts()));
  add("started", record.started.text());
  add("logs", record.logs.text());
  return "<dl>" + html + "</dl>";
}

/// What a click on the entry shows.
std::string detail_html(const RankingGroup& group, const Block& block, const Entry& entry) {
  const TrainingRecord& record = entry.record();
  std::string html =
      element("h3", "", block.model + " · " + entry.name) +
      element("p", "quiet", joined({group.title(), block.work, block.settings}, " · ")) + "<p>" +
      element("span", "chip", entry.outcome()) + " ";
  html +=
      escaped(record.status == Status::ok ? outcome_line(record).substr(2) : record.error.text()) +
      "</p>";
  Words evidence;
  for (const Text& line : *record.failure->evidence)
    evidence.push_back(escaped(plain_text(line.json())));
  if (!evidence.empty()) html += "<h4>Evidence</h4><pre>" + joined(evidence, "\n") + "</pre>";
  if (const std::string hint = record.failure->hint.text(); !hint.empty())
    html += "<h4>Hint</h4>" + element("p", "hint", hint);
  return fmt::format("<div class='{}'>{}{}{}</div>", style_of(record), html,
                     facts_html(block, entry), command_html(command_of(entry)));
}

std::string recommendation_html(const View& view, const Block& block) {
  std::string html = "<div class='pick'><div>" + element("h3", "", block.model) +
                     element("p", "quiet", block.work) + "</div><div>";
  if (!block.has_speed()) {
    const TrainingRecord& first = block.entries.front().record();
    return html +
           element("strong", "none",
                   first.status == Status::ok ? "No speed was reported" : "No layout ran") +
           element("p", "quiet", block.settings) + "</div><div class='wide'>" +
           element("p", "", first.error.text()) +
           element("p", "quiet", first.failure->hint.text()) + "</div></div>\n";
  }
  const Entry* winner = block.winner();
  if (winner == nullptr) {
    return html + element("strong", "none", "No winner") + element("p", "quiet", block.margin()) +
           "</div><div class='wide'>" + element("p", "", why_fastest(block)) + "</div></div>\n";
  }
  const TrainingRecord& record = winner->record();
  const auto per_rank = block.tokens_per_rank(*winner);
  const std::string whole = format_figure(block.shown_speed(*winner).value_or(Spread()).median);
  std::string speed =
      fmt::format("<strong>{}</strong> {}", per_rank ? format_figure(per_rank) : whole,
                  per_rank ? block.rank_unit : block.unit);
  if (const auto mfu = record.mfu.number())
    speed += fmt::format(", <strong>{}</strong>&nbsp;MFU", format_percent(mfu));
  if (const std::string& timing = view.group->timing; timing != "measured" && !timing.empty())
    speed += ", " + escaped(timing);
  Words figures;
  if (per_rank) figures.push_back(whole + " " + block.unit);
  if (!record.step_ms.is_null())
    figures.push_back(format_figure(record.step_ms->median.number()) + " ms a step");
  if (const auto peak = peak_memory_gb(record)) figures.push_back(format_gigabytes(peak));
  return html + element("strong", "", winner->name) + element("p", "quiet", block.margin()) +
         "</div><div>" + speed + element("p", "quiet", joined(figures, " · ")) + "</div><div>" +
         command_html(command_of(*winner)) + "</div>" + element("p", "why", why_fastest(block)) +
         "</div>\n";
}

class Page {
 public:
  explicit Page(const Report& report) : report_(report), views_(views_of(report.groups)) {
    for (const RankingGroup& group : report.groups) {
      for (const Block& block : group.blocks) {
        for (const Entry& entry : block.entries) add_entry(group, block, entry);
      }
    }
  }

  std::string html() {
    const NodeReview& nodes = report_.nodes;
    if (nodes.nodes > 0) {
      std::string top = table_html(nodes.summary, nodes.findings.empty() ? "passed" : "flagged");
      for (const Figure& figure : nodes.figures) top += figure_html(figure);
      add_section("nodes", "Nodes",
                  "<div class='figures'>" + top + "</div>" + table_html(nodes.details));
    }
    add_section("loss", "Loss", figures_html(loss_figures(report_.groups)));
    add_section("layouts", "Fastest layouts", views_html());
    std::string batch_sizes;
    for (const RankingGroup& group : report_.groups)
      batch_sizes += tables_html(batch_size_tables(group));
    add_section("batch-sizes", "Batch sizes", batch_sizes);
    add_section("trials", "Trials", figures_html(trial_figures(report_.tunes, report_.groups)));
    add_section("features", "Offload, copies and fine-tunes",
                tables_html(feature_tables(report_.groups)));
    add_section("collectives", "Collectives",
                tables_html(collective_tables(report_.collectives)) +
                    figures_html(collective_figures(report_.collectives)));
    add_section("configs", "Every config", configs_html());
    Table machines = machine_table(report_.records);
    add_section("machines", "Machines",
                machines.rows.empty() ? "" : "<div class='card'>" + rows_html(machines) + "</div>");
    return document_html(
        {.title = report_.title,
         .subtitle = tally(),
         .footnote =
             "A result speaks only for its engine and machine. A spread is the range of a few runs "
             "or steps, or the middle half of many; layouts whose spreads overlap are in a tie.",
         .links = links_,
         .sections = sections_,
         .details = details_});
  }

 private:
  void add_section(const char* id, const char* title, const std::string& body) {
    if (body.empty()) return;
    links_ += fmt::format("<a href='#{}'>{}</a>", id, title);
    sections_ += fmt::format("<section id='{}'><h2>{}</h2>\n{}</section>\n", id, title, body);
  }

  void add_entry(const RankingGroup& group, const Block& block, const Entry& entry) {
    const TrainingRecord& record = entry.record();
    const std::size_t number = numbers_.emplace(&entry, numbers_.size()).first->second;
    details_ += fmt::format("<template id='entry-{}'>{}</template>\n", number,
                            detail_html(group, block, entry));
    std::vector<Cell> row = entry_cells(block, entry);
    row.insert(row.begin(), {Cell(block.model, parameters_of(record)), work_cell(record)});
    row.insert(row.end(),
               {group.timing + (group.zenflow ? ", ZenFlow" : ""), engine_of(record),
                chose_key(record, "recompute") ? text_field(record.config, "recompute") : "",
                group.machine});
    configs_.rows.push_back(std::move(row));
    outcomes_.insert(record.status.text());
    row_attributes_.push_back(
        fmt::format(" class='{}' tabindex='0' data-entry='{}' data-status='{}'", style_of(record),
                    number, escaped(record.status.text())));
  }

  [[nodiscard]] std::string tally() const {
    std::map<std::string, std::size_t, std::greater<>> statuses;
    std::set<std::string> days;
    for (const Json& record : report_.records) {
      const RecordHeading heading = heading_of(record);
      const std::string status = heading.status.text();
      ++statuses[status.empty() ? "missing" : status];
      if (const std::string started = heading.started.text(); !started.empty())
        days.insert(fmt::format("{:.10}", started));
    }
    Words counts;
    for (const auto& [status, count] : statuses)
      counts.push_back(fmt::format("{} {}", count, status));
    std::string text = counted(report_.records.size(), "record");
    if (!counts.empty()) text += ": " + joined(counts);
    if (!days.empty()) text += " · " + *days.begin();
    return days.size() > 1 ? text + " to " + *days.rbegin() : text;
  }

  [[nodiscard]] std::string cell_html(const Block& block, const Entry* entry) const {
    if (entry == nullptr) return "<td></td>";
    std::string style = style_of(entry->record());
    std::string text = element("b", "", entry->outcome());
    if (entry->speed && entry->ratio) {
      const double ratio = entry->ratio->median;
      const bool leads = entry->tie || entry == block.winner();
      style = leads ? "best" : ratio >= 0.9 ? "near" : ratio >= 0.7 ? "behind" : "far";
      text = element("b", "", format_figure(entry->speed->median * block.headline_factor)) +
             element("small", "",
                     entry->tie ? "tie"
                     : leads    ? "fastest"
                                : fmt::format("{:.0f}%", 100 * ratio));
    }
    return fmt::format("<td><button class='{}' data-entry='{}' title='{}'>{}</button></td>", style,
                       numbers_.at(entry), escaped(entry->record().error.text()), text);
  }

  /// A row for each layout, the best overall first, and a column for each block.
  [[nodiscard]] std::string grid_html(const View& view) const {
    std::map<std::string, std::vector<const Entry*>> cells;
    std::map<std::string, double> scores;
    std::set<std::string> settings;
    for (const Block& block : view.blocks) settings.insert(block.settings);
    const std::string heading = speed_heading(view);
    std::string head;
    for (std::size_t column = 0; column < view.blocks.size(); ++column) {
      const Block& block = view.blocks[column];
      head += "<th>" + escaped(view.name_of(block)) +
              element("small", "", heading == "Speed" ? block.headline_unit : "") +
              element("small", "", settings.size() > 1 ? block.settings : "") + "</th>";
      for (const Entry& entry : block.entries) {
        cells.try_emplace(entry.name, view.blocks.size()).first->second[column] = &entry;
        scores[entry.name] += entry.ratio.value_or(Spread()).median;
      }
    }
    Words names;
    for (const auto& item : cells) names.push_back(item.first);
    std::ranges::stable_sort(names, std::greater(),
                             [&](const std::string& name) { return scores[name]; });
    std::string rows;
    for (const std::string& name : names) {
      rows += "<tr><th>" + escaped(name) + "</th>";
      for (std::size_t column = 0; column < view.blocks.size(); ++column)
        rows += cell_html(view.blocks[column], cells[name][column]);
      rows += "</tr>\n";
    }
    return fmt::format(
        "<div class='card'><h3>{}</h3><p class='quiet'>{}Click a cell for its details, or a "
        "failure's evidence and hint.</p><div class='scroll'><table "
        "class='grid'><thead><tr><th></th>{}</tr></thead><tbody>\n{}</tbody></table></div></div>\n",
        heading, settings.size() == 1 ? "With " + escaped(*settings.begin()) + ". " : "", head,
        rows);
  }

  [[nodiscard]] std::string views_html() const {
    constexpr std::size_t kMostTabs = 8;
    std::string tabs;
    std::string html;
    for (const View& view : views_) {
      const RankingGroup& group = *view.group;
      const std::string title = view_title(view);
      tabs += element(views_.size() > kMostTabs ? "option" : "button", "", title);
      html += "<div class='view'>" + element("h3", "place", title) +
              element("p", "caveat", group.caveat) + "<div class='card picks'>";
      for (const Block& block : view.blocks) html += recommendation_html(view, block);
      html += "</div>" + grid_html(view) + figures_html(figures_of(view)) + "</div>\n";
    }
    if (views_.size() < 2) return html;
    if (views_.size() <= kMostTabs) return "<div id='tabs'>" + tabs + "</div>\n" + html;
    return fmt::format(
        "<div id='tabs'><label>One of {} views <select>{}</select></label></div>\n{}",
        views_.size(), tabs, html);
  }

  [[nodiscard]] std::string configs_html() const {
    if (configs_.rows.empty()) return "";
    std::string options = "<option value=''>every outcome</option>";
    for (const std::string& outcome : outcomes_) options += element("option", "", outcome);
    return fmt::format(
        "<div class='card'><div class='filters'><input id='search' type='search' "
        "aria-label='Filter' placeholder='Filter by model, layout, machine…'><select id='outcome' "
        "aria-label='Outcome'>{}</select><output id='count' class='quiet'></output></div>{}</div>",
        options, rows_html(configs_, row_attributes_));
  }

  static Table configs_table(const Report& report) {
    std::string rank_unit = Block().rank_unit;
    for (const RankingGroup& group : report.groups) {
      for (const Block& block : group.blocks) {
        if (block.has_speed() && block.rank_unit != Block().rank_unit) rank_unit = block.rank_unit;
      }
    }
    Table table = entry_table(rank_unit);
    table.columns.insert(table.columns.begin(), {"model", "batch × seq"});
    table.columns.insert(table.columns.end(), {"timing", "engine", "recompute", "machine"});
    table.alignment = "lr" + table.alignment + "llll";
    return table;
  }

  const Report& report_;
  std::vector<View> views_;
  std::map<const Entry*, std::size_t> numbers_;
  Table configs_ = configs_table(report_);
  Words row_attributes_;
  std::set<std::string> outcomes_;
  std::string details_;
  std::string links_;
  std::string sections_;
};

}  // namespace

std::string page_text(const Report& report) { return Page(report).html(); }

}  // namespace parorch::report
