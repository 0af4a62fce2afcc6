// The ranks as a grid with named axes. Any set of axes gives a group: the ranks that differ from
// this one only along those.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "common/config/config.hpp"
#include "common/program/ops.hpp"

namespace parorch {

/// In the order in which ranks are numbered. Tensor-parallel ranks are neighbours, since they talk
/// most; pipeline stages are farthest apart, since they talk least. The two between make up the
/// data-parallel ranks.
enum class MeshAxis : std::uint8_t { tensor, expert, expert_data, pipeline };
inline constexpr std::size_t kMeshAxes = 4;

/// A rank's place along an axis, or in a group.
struct Axis {
  int index = 0;
  int size = 1;
};

class Mesh {
 public:
  Mesh(const Config& config, int rank);

  [[nodiscard]] Axis along(MeshAxis axis) const { return axes_.at(static_cast<std::size_t>(axis)); }
  [[nodiscard]] Axis tensor() const { return along(MeshAxis::tensor); }
  [[nodiscard]] Axis expert() const { return along(MeshAxis::expert); }
  [[nodiscard]] Axis data() const {
    const Axis outer = along(MeshAxis::expert_data);
    return {outer.index * expert().size + expert().index, outer.size * expert().size};
  }
  [[nodiscard]] Axis pipeline() const { return along(MeshAxis::pipeline); }
  [[nodiscard]] bool first_stage() const { return pipeline().index == 0; }
  [[nodiscard]] bool last_stage() const { return pipeline().index == pipeline().size - 1; }

  /// In ascending order, this rank among them.
  [[nodiscard]] std::vector<int> ranks_along(std::span<const MeshAxis> axes) const;

  /// The ranks of this rank's group; empty if it is alone there, or no member.
  [[nodiscard]] std::vector<int> members(Group group) const;
  /// Without a group, or outside it, the rank is the only one.
  [[nodiscard]] Axis place_in(std::optional<Group> group) const;

 private:
  int rank_;
  std::array<Axis, kMeshAxes> axes_;
};

}  // namespace parorch
