#include "common/train/layers/rotary.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "common/base/error.hpp"

namespace parorch {
namespace {

/// Llama 3 and YaRN slow the pairs that turn few times within the original context by `factor`,
/// keep those that turn often, and blend in between. This is the kept share of Llama 3's blend.
double llama3_kept(double frequency, const RopeScaling& scaling) {
  const double turns = scaling.original_positions * frequency / (2 * std::numbers::pi);
  return std::clamp(
      (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0.0,
      1.0);
}

/// YaRN's blend is linear in the pair's index.
double yarn_kept(int pair, int dims, double theta, const RopeScaling& scaling) {
  const auto pair_that_turns = [&](double turns) {
    return dims * std::log(scaling.original_positions / (2 * std::numbers::pi * turns)) /
           (2 * std::log(theta));
  };
  const double fast = pair_that_turns(scaling.beta_fast);
  const double slow = pair_that_turns(scaling.beta_slow);
  const double low = std::max(scaling.truncate ? std::floor(fast) : fast, 0.0);
  const double high = std::min(scaling.truncate ? std::ceil(slow) : slow, dims - 1.0);
  return 1 - std::clamp((pair - low) / (high == low ? 0.001 : high - low), 0.0, 1.0);
}

double frequency_of(int pair, int dims, const RotarySpec& rotary, int seq) {
  const double plain = std::pow(rotary.theta, -2.0 * pair / dims);
  if (!rotary.scaling) return plain;
  const RopeScaling& scaling = *rotary.scaling;
  const auto blend = [&](double kept) { return plain * (kept + (1 - kept) / scaling.factor); };
  switch (scaling.type) {
    case RopeType::llama3:
      return blend(llama3_kept(plain, scaling));
    case RopeType::linear:
      return blend(0);
    case RopeType::yarn:
      return blend(yarn_kept(pair, dims, rotary.theta, scaling));
    case RopeType::longrope:
      return plain / (seq > scaling.original_positions ? scaling.long_factor : scaling.short_factor)
                         .at(pair);
  }
  unreachable();
}

}  // namespace

std::vector<float> rotary_angles(const RotarySpec& rotary, int head_dim, const SequenceShard& own) {
  const int dims = head_dim - rotary.unrotated;
  std::vector<float> frequencies(dims / 2);
  for (int pair = 0; pair < dims / 2; ++pair)
    frequencies[pair] = static_cast<float>(frequency_of(pair, dims, rotary, own.seq));
  const auto length = static_cast<float>(rotary.scaling ? rotary.scaling->attention_factor : 1);
  std::vector<float> table;
  const int rows = own.chunks() * own.chunk_tokens();
  table.reserve(2 * frequencies.size() * rows);
  for (int row = 0; row < rows; ++row) {
    const int position = own.start(row / own.chunk_tokens()) + row % own.chunk_tokens();
    for (const float frequency : frequencies) {
      // Rounded to fp32, as transformers does and as the published weights were trained.
      const float angle = static_cast<float>(position) * frequency;
      table.insert(table.end(), {length * std::cos(angle), length * std::sin(angle)});
    }
  }
  return table;
}

RotaryTables::RotaryTables(const LayerContext& context) {
  const std::int64_t rows = context.config.seq / context.config.cp;
  for (const LayerSpec& layer : context.model.layer_pattern) {
    const AttentionSpec& attention = layer.attention;
    if (!attention.rotary || of(attention)) continue;
    const int pairs = (attention.head_dim - attention.rotary->unrotated) / 2;
    const Tensor table =
        context.builder.persistent(MemoryKind::buffers, DType::fp32, rows * pairs * 2);
    context.builder.program().constants.push_back(
        {table, [rotary = *attention.rotary, head_dim = attention.head_dim,
                 own = context.sequence()] { return rotary_angles(rotary, head_dim, own); }});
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
