// The ranks as a grid. They are numbered along the tensor axis first, since those ranks talk most,
// then along context and data, and last by pipeline stage. Experts and hybrid sharding add no
// ranks: each factors context × data in a way of its own.
#pragma once

#include <optional>
#include <vector>

#include "common/config/config.hpp"
#include "common/program/ops.hpp"

namespace parorch {

/// A rank's place along an axis, or in a group.
struct Axis {
  int index = 0;
  int size = 1;
};

class Mesh {
 public:
  Mesh(const Config& config, int rank);

  [[nodiscard]] Axis tensor() const { return place_in(Group::tensor); }
  [[nodiscard]] Axis context() const { return place_in(Group::context); }
  [[nodiscard]] Axis expert() const { return place_in(Group::expert); }
  /// Among the ranks that take different samples.
  [[nodiscard]] Axis data() const { return place_on({tp_ * cp_, dp_cp_ / cp_}); }
  [[nodiscard]] Axis pipeline() const { return place_in(Group::pipeline); }
  [[nodiscard]] bool first_stage() const { return pipeline().index == 0; }
  [[nodiscard]] bool last_stage() const { return pipeline().index == pipeline().size - 1; }

  /// The ranks of this rank's group, ascending; empty if it is alone there, or no member.
  [[nodiscard]] std::vector<int> members(Group group) const;
  /// Without a group, or outside it, the rank is the only one.
  [[nodiscard]] Axis place_in(std::optional<Group> group) const;

 private:
  /// So many evenly spaced ranks.
  struct Line {
    int stride = 1;
    int size = 1;
  };

  [[nodiscard]] Line line_of(Group group) const;
  [[nodiscard]] Axis place_on(Line line) const {
    return {rank_ / line.stride % line.size, line.size};
  }

  int rank_;
  int tp_, cp_, ep_, pp_, dp_cp_, shard_group_size_;
};

}  // namespace parorch
