#include "common/train/mesh.hpp"

namespace parorch {

Mesh::Mesh(const Config& config, int own_rank)
    : rank(own_rank),
      tensor{rank % config.tp, config.tp},
      data{rank / config.tp % config.dp(), config.dp()},
      pipeline{rank / (config.tp * config.dp()), config.pp} {}

std::vector<int> Mesh::members(Group group) const {
  const auto along = [&](Axis axis, int stride) {
    std::vector<int> ranks;
    for (int i = 0; axis.size > 1 && i < axis.size; ++i) {
      ranks.push_back(rank + (i - axis.index) * stride);
    }
    return ranks;
  };
  if (group == Group::tensor) return along(tensor, 1);
  if (group == Group::data) return along(data, tensor.size);
  std::vector<int> stages = along(pipeline, tensor.size * data.size);
  if (group == Group::pipeline || stages.empty()) return stages;
  if (!first_stage() && !last_stage()) return {};
  return {stages.front(), stages.back()};
}

}  // namespace parorch
