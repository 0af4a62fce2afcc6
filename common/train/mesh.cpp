#include "common/train/mesh.hpp"

#include "common/base/error.hpp"

namespace parorch {

Mesh::Mesh(const Config& config, int rank)
    : rank_(rank),
      tp_(config.tp),
      cp_(config.cp),
      ep_(config.ep),
      pp_(config.pp),
      dp_cp_(config.dp_cp()),
      shard_group_size_(config.shard_group_size()) {}

Mesh::Line Mesh::line_of(Group group) const {
  switch (group) {
    case Group::tensor:
      return {1, tp_};
    case Group::context:
      return {tp_, cp_};
    case Group::data:
      return {tp_, shard_group_size_};
    case Group::replica:
      return {tp_ * shard_group_size_, dp_cp_ / shard_group_size_};
    case Group::expert:
      return {tp_, ep_};
    case Group::expert_data:
      return {tp_ * ep_, shard_group_size_ / ep_};
    case Group::pipeline:
      return {tp_ * dp_cp_, pp_};
    case Group::embedding:
      if (pp_ == 1 || (!first_stage() && !last_stage())) return {};
      return {tp_ * dp_cp_ * (pp_ - 1), 2};
  }
  unreachable();
}

std::vector<int> Mesh::members(Group group) const {
  const Line line = line_of(group);
  std::vector<int> ranks(line.size > 1 ? line.size : 0);
  for (int i = 0; i < std::ssize(ranks); ++i)
    ranks[i] = rank_ + (i - place_on(line).index) * line.stride;
  return ranks;
}

Axis Mesh::place_in(std::optional<Group> group) const {
  return group ? place_on(line_of(*group)) : Axis{};
}

}  // namespace parorch
