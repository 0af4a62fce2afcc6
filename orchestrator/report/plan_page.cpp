#include "orchestrator/report/plan_page.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "orchestrator/record/table.hpp"
#include "orchestrator/report/chart.hpp"
#include "orchestrator/report/html.hpp"

namespace parorch::report {
namespace {

std::string plan_unit(const PlanPage& plan) {
  return plan.on_gpus ? "tokens/s/GPU" : "tokens/s/rank";
}

const char* fit_text(const PlanRow& row) {
  if (row.too_close_to_call) return "too close to call";
  return row.fits ? "fits" : "out of memory";
}

std::string speed_against_memory(const PlanPage& plan) {
  // Layouts that need many times the limit would squeeze the others into a corner.
  const double widest_gb =
      2 * std::max(plan.limit_gb, std::ranges::min(plan.rows, {}, &PlanRow::memory_gb).memory_gb);
  std::vector<LinearCurve> curves = {
      {{"fits"}}, {{"out of memory"}}, {{"too close to call"}}, {{"best"}}};
  std::size_t beyond = 0;
  for (const PlanRow& row : plan.rows) {
    const bool best = row.fits && &row == &plan.rows.front();
    if (row.memory_gb > widest_gb && !row.fits) {
      ++beyond;
      continue;
    }
    const auto curve = best ? curves.end() - 1
                            : std::ranges::find(curves, fit_text(row), [](const LinearCurve& each) {
                                return each.curve.name;
                              });
    curve->curve.points.push_back(
        {row.memory_gb,
         {row.tokens_per_rank},
         fmt::format("{}: {} {}, {}", row.layout, format_figure(row.tokens_per_rank),
                     plan_unit(plan), format_gigabytes(row.memory_gb))});
  }
  std::string subtitle = plan.heading + ".";
  if (beyond > 0)
    subtitle +=
        fmt::format(" Not drawn: {} that need over {}.", beyond, format_gigabytes(widest_gb));
  return linear_chart({"Predicted speed against memory", subtitle},
                      {.x_title = "memory of the fullest rank, GB",
                       .y_title = plan_unit(plan) + ", predicted",
                       .x_limit = plan.limit_gb,
                       .limit_name = "limit, " + format_gigabytes(plan.limit_gb)},
                      curves);
}

Table plan_table(const PlanPage& plan) {
  Table table{
      .title = "Predicted layouts",
      .subtitle = fmt::format("{} of {} legal ones, the best first", plan.rows.size(), plan.legal),
      .columns = {"layout", plan_unit(plan), "MFU", "memory", "fit", "step ms",
                  "exposed communication ms", "pipeline bubble ms"},
      .alignment = "lrrrlrrr"};
  for (const PlanRow& row : plan.rows) {
    table.rows.push_back({row.layout, figure_cell(row.tokens_per_rank), percent_cell(row.mfu),
                          gigabytes_cell(row.memory_gb), Cell(fit_text(row)),
                          figure_cell(row.step_ms), figure_cell(row.exposed_communication_ms),
                          figure_cell(row.bubble_ms)});
  }
  table.drop_empty_columns();
  return table;
}

std::string best_layout_html(const PlanPage& plan) {
  const PlanRow& best = plan.rows.front();
  if (!best.fits) return element("h3", "", "No layout fits");
  std::string speed =
      fmt::format("<strong>{}</strong> {}", format_figure(best.tokens_per_rank), plan_unit(plan));
  if (best.mfu) speed += fmt::format(", <strong>{}</strong> MFU", format_percent(best.mfu));
  return element("h3", "", "Best: " + best.layout) +
         fmt::format("<p>{}, predicted, in {} of {}{}</p>", speed, format_gigabytes(best.memory_gb),
                     format_gigabytes(plan.limit_gb),
                     best.too_close_to_call ? ", which is too close to call" : "") +
         command_html(plan.command);
}

}  // namespace

std::string page_text(const PlanPage& plan) {
  return document_html(
      {.title = "Plan for " + plan.model,
       .subtitle = plan.heading,
       .footnote = "Every figure here is predicted, and nothing was run.",
       .sections = fmt::format(
           "<section class='plan'><h2>Layouts</h2><div class='card picks'>{}</div>{}{}</section>\n",
           best_layout_html(plan), figure_html({"plan", speed_against_memory(plan)}),
           table_html(plan_table(plan)))});
}

}  // namespace parorch::report
