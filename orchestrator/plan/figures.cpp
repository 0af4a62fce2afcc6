#include "orchestrator/plan/figures.hpp"

#include <fmt/format.h>

#include <cmath>

#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/config/stack.hpp"
#include "common/model/inventory.hpp"

namespace parorch {
namespace {

/// "300B", "1.5T", "2e12".
double read_tokens(const std::string& text) {
  const std::map<char, double> units = {
      {'k', 1e3}, {'m', 1e6}, {'b', 1e9}, {'g', 1e9}, {'t', 1e12}};
  const auto unit = units.find(lower_case(text).back());
  try {
    const double tokens = unit == units.end()
                              ? read_number(text, 0)
                              : read_number(text.substr(0, text.size() - 1), 0) * unit->second;
    if (tokens >= 1 && tokens <= 1e21) return tokens;
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the message below says more.
  }
  throw InputError(fmt::format("must be a count such as 300B, 1.5T or 2e12, not \"{}\"", text));
}

double in_gb(std::int64_t bytes) { return static_cast<double>(bytes) / 1e9; }

Json or_null(const std::optional<double>& figure) { return figure ? Json(*figure) : Json(); }

}  // namespace

TrainingBudget read_budget(const Options& options) {
  TrainingBudget budget;
  if (options.has("--train-tokens"))
    budget.tokens = options.read("--train-tokens", "", read_tokens);
  if (!options.has("--price")) return budget;
  if (!budget.tokens)
    throw InputError("--price needs --train-tokens: how many tokens the whole training takes");
  budget.price =
      options.read("--price", "", [](const std::string& text) { return read_number(text, 0); });
  return budget;
}

LayoutFigures figures_of(const PlannedLayout& layout, const PlannedJob& job,
                         const TrainingBudget& budget) {
  const Config& config = layout.config;
  const Stack& stack = stack_of(config);
  const double step_ms = layout.prediction.time.step_ms;
  LayoutFigures figures{step_ms * stack.low_time, step_ms * stack.high_time,
                        1e3 * config.global_batch * config.seq / step_ms};
  if (const double spread = layout.prediction.time_spread; spread > 0) {
    constexpr double kFourInFive = 1.28;  // Standard deviations.
    figures.low_ms = step_ms * std::exp(-kFourInFive * spread);
    figures.high_ms = step_ms * std::exp(kFourInFive * spread);
  }
  if (job.hardware.gpu && config.dtype == DType::bf16) {
    figures.mfu = figures.tokens_per_s * flops_per_token(job.run.model, config.seq) /
                  (job.hardware.peak_tflops * 1e12 * config.ranks);
  }
  if (!budget.tokens) return figures;
  const double hours = *budget.tokens / figures.tokens_per_s / 3600;
  figures.days = hours / 24;
  if (budget.price) figures.cost = hours * config.ranks * *budget.price;
  return figures;
}

Json layout_json(const PlannedLayout& layout, const PlannedJob& job, const TrainingBudget& budget) {
  const auto& [config, prediction] = layout;
  Json arenas = Json::array();
  for (int rank = 0; rank < config.ranks; ++rank)
    arenas.push_back(prediction.stages[rank / rank_of_stage(config, 1)].arena_bytes);
  Json kinds = Json::object();
  for (int kind = 0; kind < kMemoryKinds; ++kind) {
    kinds[std::string(name_of(static_cast<MemoryKind>(kind))) + "_gb"] =
        in_gb(prediction.stages[prediction.fullest].kind_bytes.at(kind));
  }
  const LayoutFigures figures = figures_of(layout, job, budget);
  return {{"config", config},
          {"strategy", strategy_label(config)},
          {"parameters", parameter_count(job.run.model)},
          {"fits", prediction.fits},
          {"too_close_to_call", prediction.too_close_to_call},
          {"arena_bytes", std::move(arenas)},
          {"device_gb", in_gb(prediction.device_bytes)},
          {"headroom_gb", in_gb(prediction.headroom_bytes)},
          {"host_gb", in_gb(prediction.host_bytes)},
          {"mem_profile", std::move(kinds)},
          {"step_ms", prediction.time.step_ms},
          {"step_ms_range", {figures.low_ms, figures.high_ms}},
          {"exposed_communication_ms", prediction.time.exposed_communication_ms},
          {"bubble_ms", prediction.time.bubble_ms},
          {"offload_ms", prediction.time.offload_ms},
          {"tokens_per_sec", figures.tokens_per_s},
          {"mfu", or_null(figures.mfu)},
          {"days", or_null(figures.days)},
          {"cost", or_null(figures.cost)}};
}

std::string figures_text(const PlannedLayout& layout, const PlannedJob& job,
                         const TrainingBudget& budget) {
  const LayoutFigures figures = figures_of(layout, job, budget);
  const double step_ms = layout.prediction.time.step_ms;
  const int digits = step_ms < 100 ? 1 : 0;
  std::string text = fmt::format(
      "{:.{}f} ms a step (likely {:.{}f} to {:.{}f}), {} tokens a second", step_ms, digits,
      figures.low_ms, digits, figures.high_ms, digits, short_count(figures.tokens_per_s));
  if (figures.mfu) text += fmt::format(", MFU {:.0f}%", 100 * *figures.mfu);
  if (!budget.tokens || !figures.days) return text;
  const double days = *figures.days;
  text += fmt::format("; {} tokens take {} days ({} to {})", short_count(*budget.tokens),
                      short_count(days), short_count(days * figures.low_ms / step_ms),
                      short_count(days * figures.high_ms / step_ms));
  if (figures.cost) text += " and cost " + short_count(*figures.cost);
  return text;
}

std::string short_count(double count) {
  for (const char* unit : {"", "k", "M", "B"}) {
    if (count < 999.5) return fmt::format("{:.3g}{}", count, unit);
    count /= 1000;
  }
  return fmt::format("{:.3g}T", count);
}

}  // namespace parorch
