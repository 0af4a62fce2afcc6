#include "orchestrator/plan/tables.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/terminal.hpp"
#include "common/base/text.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/config/stack.hpp"
#include "orchestrator/record/legend.hpp"

namespace parorch {
namespace {

using Cells = std::vector<std::string>;

std::string gb_cell(std::int64_t bytes) {
  return fmt::format("{:.1f}", static_cast<double>(bytes) / 1e9);
}

std::string ms_cell(double ms, double step_ms) {
  return fmt::format("{:.{}f}", ms, step_ms < 10 ? 2 : step_ms < 1000 ? 1 : 0);
}

void append(Cells& cells, const Cells& more) {
  cells.insert(cells.end(), more.begin(), more.end());
}

/// Under "layout", "micro" and "with".
Cells layout_cells(const Config& config) {
  std::vector<std::string> with;
  if (config.shard_group_size() < config.dp_cp())
    with.push_back(fmt::format("sh{}", config.shard_group_size()));
  if (config.recompute == Recompute::full)
    with.push_back(config.recompute_layers ? fmt::format("rc{}", *config.recompute_layers) : "rc");
  if (config.recompute == Recompute::selective) with.emplace_back("sel");
  if (config.sequence_parallel) with.emplace_back("sp");
  if (config.virtual_stages > 1) with.push_back(fmt::format("v{}", config.virtual_stages));
  if (config.pp > 1 && config.pipeline_schedule == PipelineSchedule::zero_bubble)
    with.emplace_back("zb");
  return {strategy_label(config), std::to_string(config.micro_batch), joined(with, " ")};
}

/// Under "GB" and "free".
Cells memory_cells(const Prediction& prediction) {
  return {gb_cell(prediction.device_bytes),
          gb_cell(prediction.headroom_bytes) + (prediction.too_close_to_call ? "?" : "")};
}

Cells speed_headings(const TrainingBudget& budget) {
  Cells headings = {"step ms", "tokens/s", "MFU"};
  if (budget.tokens) headings.emplace_back("days");
  if (budget.price) headings.emplace_back("cost");
  return headings;
}

Cells speed_cells(const PlannedLayout& layout, const PlannedJob& job,
                  const TrainingBudget& budget) {
  Cells cells = {"OOM"};
  if (layout.prediction.fits) {
    const LayoutFigures figures = figures_of(layout, job, budget);
    const double step_ms = layout.prediction.time.step_ms;
    cells = {ms_cell(step_ms, step_ms), short_count(figures.tokens_per_s),
             figures.mfu ? fmt::format("{:.0f}%", 100 * *figures.mfu) : "-"};
    if (figures.days) cells.push_back(short_count(*figures.days));
    if (figures.cost) cells.push_back(short_count(*figures.cost));
  }
  cells.resize(speed_headings(budget).size(), "-");
  return cells;
}

std::string with_legend(const std::vector<Cells>& rows, std::string_view alignment) {
  Legend legend;
  for (const std::string& heading : rows.front()) legend.add(heading);
  for (const Cells& row : rows) {
    for (const std::string& cell : row) {
      legend.add_words_of(cell);
      if (cell.ends_with('?')) legend.add("?");
    }
  }
  return format_columns(rows, alignment.substr(0, rows.front().size())) + "\n" +
         legend.terminal_text() + "\n";
}

}  // namespace

std::string engine_of(const Config& config) {
  return config.stack_profile ? config.stack_profile->name : "the built-in engine";
}

std::string job_heading(const PlannedJob& job, const Config& layout) {
  const Json keys = layout;
  std::string text = fmt::format(
      "{} on {} × {} ({}) in {}, global batch {}, seq {}, {} gradients", job.run.model.name,
      layout.ranks, job.hardware.name,
      format_bytes(layout.memory_limit_bytes > 0 ? layout.memory_limit_bytes
                                                 : job.hardware.memory_bytes),
      engine_of(layout), layout.global_batch, layout.seq, plain_text(keys["grad_dtype"]));
  if (layout.offload != Offload::none) text += ", offload " + plain_text(keys["offload"]);
  return text + "; times are predicted\n";
}

std::string layout_table(std::span<const PlannedLayout> layouts, const PlannedJob& job,
                         const TrainingBudget& budget) {
  const bool offloads = layouts.front().config.offload != Offload::none;
  std::vector<Cells> rows = {{"layout", "micro", "with", "GB", "free"}};
  append(rows[0], speed_headings(budget));
  // The days and cost take the place of the waits.
  if (!budget.tokens) append(rows[0], {"exposed", offloads ? "offload" : "bubble"});
  if (offloads) rows[0].emplace_back("host");
  for (const PlannedLayout& layout : layouts) {
    const SimulatedStep& time = layout.prediction.time;
    Cells& row = rows.emplace_back(layout_cells(layout.config));
    append(row, memory_cells(layout.prediction));
    append(row, speed_cells(layout, job, budget));
    if (!budget.tokens) {
      append(row, {ms_cell(time.exposed_communication_ms, time.step_ms),
                   ms_cell(offloads ? time.offload_ms : time.bubble_ms, time.step_ms)});
    }
    if (offloads) row.push_back(gb_cell(layout.prediction.host_bytes));
  }
  return with_legend(rows, "lrlrrrrrrrrrr");
}

std::string scaling_table(std::span<const ScalingRow> rows, const TrainingBudget& budget) {
  std::vector<Cells> table = {{"ranks", "batch", "layout", "micro", "with", "GB", "free"}};
  append(table[0], speed_headings(budget));
  table[0].emplace_back("scaling");
  std::optional<double> first_rate;
  for (const auto& [job, best] : rows) {
    const Config& base = job.run.config;
    Cells& row =
        table.emplace_back(Cells{std::to_string(base.ranks), std::to_string(base.global_batch)});
    if (best) {
      append(row, layout_cells(best->config));
      if (best->config.offload != Offload::none)
        row.back() += row.back().empty() ? "offload" : " offload";
      append(row, memory_cells(best->prediction));
      append(row, speed_cells(*best, job, budget));
    } else {
      row.emplace_back("none is legal");
    }
    if (best && best->prediction.fits) {
      const double rate = figures_of(*best, job, budget).tokens_per_s / base.ranks;
      first_rate = first_rate.value_or(rate);
      row.push_back(fmt::format("{:.0f}%", 100 * rate / *first_rate));
    }
    row.resize(table[0].size(), "-");
  }
  return with_legend(table, "rrlrlrrrrrrrr");
}

}  // namespace parorch
