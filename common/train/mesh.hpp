// A rank's place among the tensor, data and pipeline axes. Tensor-parallel ranks are neighbours,
// since they talk most; pipeline stages are farthest apart, since they talk least.
#pragma once

#include <vector>

#include "common/config/config.hpp"
#include "common/program/ops.hpp"

namespace parorch {

struct Axis {
  int index = 0;
  int size = 1;
};

struct Mesh {
  Mesh(const Config& config, int own_rank);

  /// The ranks of this rank's group; empty if it is alone there, or no member.
  [[nodiscard]] std::vector<int> members(Group group) const;

  [[nodiscard]] bool first_stage() const { return pipeline.index == 0; }
  [[nodiscard]] bool last_stage() const { return pipeline.index == pipeline.size - 1; }

  int rank;
  Axis tensor, data, pipeline;
};

}  // namespace parorch
