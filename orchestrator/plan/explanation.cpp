#include "orchestrator/plan/explanation.hpp"

#include <fmt/format.h>

#include <utility>

#include "common/base/terminal.hpp"
#include "common/base/text.hpp"
#include "common/base/words.hpp"
#include "common/plan/estimate.hpp"
#include "common/plan/layouts.hpp"
#include "orchestrator/plan/tables.hpp"

namespace parorch {
namespace {

struct CauseName {
  const char* field;
  const char* words;
};

constexpr std::array<CauseName, kCauses> kCauseNames = {{
    {"matmul", "matrix multiplications"},
    {"attention", "attention"},
    {"other_compute", "norms, activations and the loss"},
    {"recompute", "recompute"},
    {"optimizer", "optimizer"},
    {"tensor_parallel", "exposed tensor-parallel communication"},
    {"context_parallel", "exposed context-parallel communication"},
    {"expert_parallel", "exposed expert-parallel communication"},
    {"data_parallel", "exposed data-parallel communication"},
    {"pipeline_messages", "exposed pipeline messages"},
    {"bubble", "pipeline bubble"},
    {"host", "waiting for the host to launch kernels"},
    {"offload", "waiting for the offloaded optimizer"},
}};

/// The simulator knows how long the device waits, but only the estimate knows for what.
CauseTimes scaled_to(CauseTimes causes, const SimulatedStep& step) {
  const auto scale = [&](Cause first, Cause last, double ms) {
    const double estimated_ms = causes.sum(first, last);
    for (auto i = static_cast<std::size_t>(first); i <= static_cast<std::size_t>(last); ++i)
      causes.ms.at(i) *= estimated_ms > 0 ? ms / estimated_ms : 0;
    if (estimated_ms == 0) causes[last] = ms;
  };
  scale(Cause::tensor, Cause::data, step.exposed_communication_ms);
  scale(Cause::messages, Cause::bubble, step.bubble_ms);
  causes[Cause::offload] = step.offload_ms;
  scale(Cause::matmul, Cause::optimizer, step.step_ms - causes.sum(Cause::tensor, Cause::offload));
  return causes;
}

bool is_better(const Prediction& next, const Prediction& last) {
  constexpr double kWorthSaying = 0.99;
  if (!next.fits || (last.fits_safely() && !next.fits_safely())) return false;
  return !last.fits || next.fits_safely() != last.fits_safely() ||
         next.time.step_ms < kWorthSaying * last.time.step_ms;
}

/// With the same ranks, global batch and precision, and every key of the layout open.
PlannedJob opened(const PlannedJob& job) {
  PlannedJob open = job;
  for (const char* key : kPlannedKeys) open.keys.erase(key);
  open.keys["grad_dtype"] = Json(job.run.config)["grad_dtype"];
  return open;
}

std::string memory_table(const Prediction& prediction) {
  const StageMemory& memory = prediction.stages[prediction.fullest];
  const auto& [weights, gradients, optimizer, activations, buffers] = memory.kind_bytes;
  std::vector<std::vector<std::string>> rows;
  for (const auto& [words, bytes] :
       {std::pair("weights", weights),
        {"gradients", gradients},
        {"optimizer state", optimizer},
        {"activations and logits", activations},
        {"gathered weights, buckets and allocator slack", buffers},
        {"CUDA, NCCL and other libraries", prediction.device_bytes - memory.arena_bytes}}) {
    rows.push_back({words, fmt::format("{:.2f} GB", static_cast<double>(bytes) / 1e9),
                    fmt::format("{:.0f}%", 100 * static_cast<double>(bytes) /
                                               static_cast<double>(prediction.device_bytes))});
  }
  return format_columns(rows, "lrr");
}

std::string time_table(const CauseTimes& time) {
  std::vector<std::vector<std::string>> rows;
  for (std::size_t i = 0; i < kCauses; ++i) {
    const double share = time.ms.at(i) / time.total();
    if (share < 0.0005) continue;
    rows.push_back({kCauseNames.at(i).words, fmt::format("{:.1f} ms", time.ms.at(i)),
                    fmt::format("{:.0f}%", 100 * share)});
  }
  return format_columns(rows, "lrr");
}

std::string verdict(const Prediction& prediction) {
  const std::string bytes = format_bytes(std::abs(prediction.headroom_bytes));
  const std::string text = prediction.fits ? "it fits with " + bytes + " to spare"
                           : prediction.headroom_bytes < 0
                               ? "it is " + bytes + " over the limit"
                               : "the host has no room for what it offloads";
  return text + (prediction.too_close_to_call ? ", which is too close to call" : "");
}

}  // namespace

Explanation explain(const PlannedJob& job, const SearchEffort& effort) {
  const Config& config = job.run.config;
  const ModelSpec& model = job.run.model;
  if (const auto problem = layout_problem(config, model)) throw InputError(*problem);
  Explanation explanation{{config, predict_in_stack(config, model, job.hardware)}};
  explanation.time = scaled_to(Estimator(config, model, job.hardware).estimate(config).time,
                               explanation.layout.prediction.time);

  const PlannedJob open = opened(job);
  const std::vector<Config> all = layouts_of(open);
  std::vector<Config> near = all;
  std::erase_if(near, [&](const Config& other) { return keys_apart(config, other) != 1; });
  Prediction last = explanation.layout.prediction;
  for (const std::vector<Config>* layouts : {&std::as_const(near), &all}) {
    if (layouts->empty()) continue;
    const PlannedLayout best = plan_of(open, *layouts, effort).layouts.front();
    if (!is_better(best.prediction, last)) continue;
    explanation.improvements.push_back(best);
    last = best.prediction;
  }
  if (!last.fits) explanation.otherwise = more_ranks_advice(open, "");
  return explanation;
}

std::string explanation_text(const Explanation& explanation, const PlannedJob& job,
                             const TrainingBudget& budget) {
  const auto& [config, prediction] = explanation.layout;
  const ModelSpec& model = job.run.model;
  const auto count = [](std::int64_t parameters) {
    return short_count(static_cast<double>(parameters));
  };
  std::string text = job_heading(job, config);
  text += fmt::format("Layout: {}, which makes {} with {} microbatch{} each\n",
                      flags_of(layout_keys(config)), counted(config.dp(), "replica"),
                      config.microbatches(), config.microbatches() == 1 ? "" : "es");
  text += fmt::format("Parameters: {}; {} active for a token, {} trained\n\n",
                      count(parameter_count(model)), count(active_count(model)),
                      count(trainable_count(model)));
  text += fmt::format(
      "Peak memory{}: {}; {}\n{}\n",
      config.pp > 1 ? fmt::format(" of stage {}, the fullest", prediction.fullest) : "",
      format_bytes(prediction.device_bytes), verdict(prediction), memory_table(prediction));
  text += fmt::format("Time{}: {}\n{}\n", prediction.fits ? "" : ", if it fitted",
                      figures_text(explanation.layout, job, budget), time_table(explanation.time));
  for (const auto& [better, predicted] : explanation.improvements) {
    text += fmt::format(
        "{}: {}\n  {:.1f} ms a step ({:+.0f}%) in {}; {}\n",
        &better == &explanation.improvements.front().config && keys_apart(config, better) == 1
            ? "The one change that helps most"
            : "The best layout",
        flags_of(changed_keys(config, better)), predicted.time.step_ms,
        100 * (predicted.time.step_ms / prediction.time.step_ms - 1),
        format_bytes(predicted.device_bytes), verdict(predicted));
  }
  if (explanation.improvements.empty() && prediction.fits)
    text += "No other layout of these ranks and this batch is predicted to be 1% faster.\n";
  return text + explanation.otherwise;
}

Json explanation_json(const Explanation& explanation, const PlannedJob& job,
                      const TrainingBudget& budget) {
  Json json = layout_json(explanation.layout, job, budget);
  json["active_parameters"] = active_count(job.run.model);
  json["trainable_parameters"] = trainable_count(job.run.model);
  for (std::size_t i = 0; i < kCauses; ++i)
    json["time_ms"][kCauseNames.at(i).field] = explanation.time.ms.at(i);
  json["improvements"] = Json::array();
  for (const auto& [better, predicted] : explanation.improvements) {
    json["improvements"].push_back(
        {{"keys", changed_keys(explanation.layout.config, better)},
         {"step_ms", predicted.time.step_ms},
         {"device_gb", static_cast<double>(predicted.device_bytes) / 1e9},
         {"too_close_to_call", predicted.too_close_to_call}});
  }
  return json;
}

}  // namespace parorch
