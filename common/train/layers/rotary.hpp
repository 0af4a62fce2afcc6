// The angles of rotary position embeddings.
#pragma once

#include <vector>

#include "common/train/layers/context.hpp"

namespace parorch {

/// [this rank's positions, rotated pairs, 2]: each angle's cosine and sine.
std::vector<float> rotary_angles(const RotarySpec& rotary, int head_dim, const SequenceShard& own);

/// The program's tables of them. Layers that rotate alike share one.
class RotaryTables {
 public:
  explicit RotaryTables(const LayerContext& context);

  /// Absent for a layer without rotary positions.
  [[nodiscard]] Tensor of(const AttentionSpec& attention) const;

 private:
  std::vector<std::pair<AttentionSpec, Tensor>> tables_;
};

}  // namespace parorch
