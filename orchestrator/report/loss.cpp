#include "orchestrator/report/loss.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "orchestrator/report/chart.hpp"

namespace parorch::report {
namespace {

/// A record has the steps of its own run, which may have resumed another.
Curve training_losses(const TrainingRecord& record) {
  constexpr std::size_t kMostPoints = 250;
  const std::vector<Number>& losses = *record.loss;
  const double first = record.finetune->resumed_from.number().value_or(0);
  const std::size_t stride =
      std::max<std::size_t>(1, (losses.size() + kMostPoints - 1) / kMostPoints);
  Curve curve{stride == 1 ? "training" : fmt::format("training, mean of {} steps", stride)};
  for (std::size_t start = 0; start < losses.size(); start += stride) {
    const std::size_t end = std::min(start + stride, losses.size());
    double sum = 0;
    int count = 0;
    for (std::size_t i = start; i < end; ++i) {
      sum += losses[i].number().value_or(0);
      count += losses[i].number() ? 1 : 0;
    }
    if (count > 0)
      curve.points.push_back({first + static_cast<double>(start + 1 + end) / 2, {sum / count}});
  }
  return curve;
}

Curve held_out_losses(const TrainingRecord& record) {
  Curve curve{"held out"};
  for (const Json& point : *record.finetune->held_out) {
    const auto step = number_field(point, "step");
    const auto loss = number_field(point, "loss");
    if (step && loss)
      curve.points.push_back({*step, {*loss}, fmt::format("step {}: {:.4f}", *step, *loss)});
  }
  return curve;
}

std::string loss_chart(const Block& block, const Entry& entry) {
  const TrainingRecord& record = entry.record();
  const Curve training = training_losses(record);
  const Curve held_out = held_out_losses(record);
  if (training.points.empty() && held_out.points.empty()) return "";
  std::string subtitle = fmt::format("{}, {}.", entry.name, block.work);
  if (const double step = record.finetune->resumed_from.number().value_or(0); step > 0)
    subtitle += fmt::format(" This run resumed from step {}.", step);
  if (record.status != Status::ok) subtitle += fmt::format(" It ended with {}.", entry.outcome());
  return linear_chart({"Loss of " + block.model, subtitle}, {.x_title = "step", .y_title = "loss"},
                      {{training, true, training.points.size() == 1}, {held_out, true, true}});
}

}  // namespace

std::vector<Figure> loss_figures(const std::vector<RankingGroup>& groups) {
  std::vector<Figure> figures;
  for (const RankingGroup& group : groups) {
    for (const Block& block : group.blocks) {
      for (const Entry& entry : block.entries) {
        if (entry.record().finetune.is_null()) continue;
        if (std::string svg = loss_chart(block, entry); !svg.empty())
          figures.push_back({"loss", std::move(svg)});
      }
    }
  }
  return figures;
}

}  // namespace parorch::report
