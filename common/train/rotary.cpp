#include "common/train/rotary.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace parorch {
namespace {

/// Llama 3 slows the pairs that turn few times within the original context by `factor`, keeps
/// those that turn often, and blends in between.
double scaled_frequency(double frequency, const RopeScaling& scaling) {
  const double turns = scaling.original_positions * frequency / (2 * std::numbers::pi);
  const double kept = std::clamp(
      (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0.0,
      1.0);
  return frequency * (kept + (1 - kept) / scaling.factor);
}

}  // namespace

std::vector<float> rotary_angles(const ModelSpec& model, int seq) {
  std::vector<float> frequencies;
  for (int i = 0; i < model.head_dim; i += 2) {
    double frequency = std::pow(model.rope_theta, -static_cast<double>(i) / model.head_dim);
    if (model.rope_scaling) frequency = scaled_frequency(frequency, *model.rope_scaling);
    frequencies.push_back(static_cast<float>(frequency));
  }
  std::vector<float> table;
  table.reserve(2 * frequencies.size() * seq);
  for (int position = 0; position < seq; ++position) {
    for (const float frequency : frequencies) {
      // Rounded to fp32, as transformers does and as the published weights were trained.
      const float angle = static_cast<float>(position) * frequency;
      table.insert(table.end(), {std::cos(angle), std::sin(angle)});
    }
  }
  return table;
}

}  // namespace parorch
