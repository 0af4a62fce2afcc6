#include "common/train/layers/rotary.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace parorch {
namespace {

/// Slows the pairs that turn few times within the original context by `factor`, keeps
/// those that turn often, and blends in between.
double scaled_frequency(double frequency, const RopeScaling& scaling) {
  const double turns = scaling.original_positions * frequency / (2 * std::numbers::pi);
  const double kept = std::clamp(
      (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0.0,
      1.0);
  return frequency * (kept + (1 - kept) / scaling.factor);
}

}  // namespace

std::vector<float> rotary_angles(const RotarySpec& rotary, int head_dim, int seq) {
  std::vector<float> frequencies;
  for (int i = 0; i < head_dim; i += 2) {
    double frequency = std::pow(rotary.theta, -static_cast<double>(i) / head_dim);
    if (rotary.scaling) frequency = scaled_frequency(frequency, *rotary.scaling);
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

RotaryTables::RotaryTables(const LayerContext& context) {
  const int seq = context.config.seq;
  for (const LayerSpec& layer : context.model.layer_pattern) {
    const AttentionSpec& attention = layer.attention;
    if (!attention.rotary || of(attention)) continue;
    const Tensor table = context.builder.persistent(MemoryKind::buffers, DType::fp32,
                                                    std::int64_t{seq} * attention.head_dim);
    context.builder.program().constants.push_back(
        {table, rotary_angles(*attention.rotary, attention.head_dim, seq)});
    tables_.emplace_back(attention, table);
  }
}

Tensor RotaryTables::of(const AttentionSpec& attention) const {
  for (const auto& [known, table] : tables_) {
    if (known.rotary == attention.rotary && known.head_dim == attention.head_dim) return table;
  }
  return {};
}

}  // namespace parorch
