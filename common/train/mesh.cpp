#include "common/train/mesh.hpp"

#include <algorithm>

#include "common/base/error.hpp"

namespace parorch {
namespace {

int size_along(MeshAxis axis, const Config& config) {
  switch (axis) {
    case MeshAxis::tensor:
      return config.tp;
    case MeshAxis::expert:
      return config.ep;
    case MeshAxis::expert_data:
      return config.dp() / config.ep;
    case MeshAxis::pipeline:
      return config.pp;
  }
  unreachable();
}

std::vector<MeshAxis> axes_of(Group group) {
  switch (group) {
    case Group::data:
      return {MeshAxis::expert, MeshAxis::expert_data};
    case Group::expert:
      return {MeshAxis::expert};
    case Group::expert_data:
      return {MeshAxis::expert_data};
    case Group::tensor:
      return {MeshAxis::tensor};
    case Group::pipeline:
    case Group::embedding:
      return {MeshAxis::pipeline};
  }
  unreachable();
}

}  // namespace

Mesh::Mesh(const Config& config, int rank) : rank_(rank) {
  for (std::size_t axis = 0; axis < kMeshAxes; ++axis) {
    const int size = size_along(static_cast<MeshAxis>(axis), config);
    axes_.at(axis) = {rank % size, size};
    rank /= size;
  }
}

std::vector<int> Mesh::ranks_along(std::span<const MeshAxis> axes) const {
  std::vector<int> ranks = {rank_};
  int stride = 1;
  for (std::size_t axis = 0; axis < kMeshAxes; stride *= axes_.at(axis++).size) {
    if (std::ranges::count(axes, static_cast<MeshAxis>(axis)) == 0) continue;
    std::vector<int> wider;
    for (int index = 0; index < axes_.at(axis).size; ++index) {
      for (const int rank : ranks) wider.push_back(rank + (index - axes_.at(axis).index) * stride);
    }
    ranks = std::move(wider);
  }
  return ranks;
}

std::vector<int> Mesh::members(Group group) const {
  std::vector<int> ranks = ranks_along(axes_of(group));
  if (ranks.size() == 1) return {};
  if (group != Group::embedding) return ranks;
  if (!first_stage() && !last_stage()) return {};
  return {ranks.front(), ranks.back()};
}

Axis Mesh::place_in(std::optional<Group> group) const {
  const std::vector<int> ranks = group ? members(*group) : std::vector<int>();
  if (ranks.empty()) return {};
  return {static_cast<int>(std::ranges::lower_bound(ranks, rank_) - ranks.begin()),
          static_cast<int>(ranks.size())};
}

}  // namespace parorch
